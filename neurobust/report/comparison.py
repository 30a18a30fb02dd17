"""Many runs on one page: who leads at each budget, and the evaluations behind that."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from markupsafe import Markup

from neurobust.errors import InputError
from neurobust.report import curves, sections, tables, terms
from neurobust.report.charts import Intervals
from neurobust.report.grouping import Contestant, Experiment, attack_figures, contestants, figures_of
from neurobust.report.page import Contents, Page, Section
from neurobust.report.ranking import Ranking, rankings
from neurobust.report.record import Evaluation
from neurobust.report.result import Report
from neurobust.report.tables import Row

_LINK = Markup('<a href="#{}">{}</a>')
_IN_THE_HEADING = ("threat", "data")
_NOT_FOR_A_PAPER = ("rank", "as logged %", "p against the leader", "warnings")


class Comparison(Page):
    """Reports side by side. `save` writes `report.html`, the tables as Markdown, CSV and LaTeX, and the charts.

    Attributes:
        rows: One for each model and budget, ranked, with the model's lowest figure there.
        details: One for each figure of each evaluation.
    """

    def __init__(self, reports: Sequence[Report]) -> None:
        if not reports:
            raise InputError("There are no reports to compare.")
        self.rankings = rankings(contestants([report.typed for report in reports]))
        self.models = list(dict.fromkeys(entry.model for ranking in self.rankings for entry in ranking.entries))
        self.rows = tables.without_empty_columns([row for ranking in self.rankings for row in ranking.rows])
        details = [row for model in self.models for each in model.experiments for row in _details(model, each)]
        self.details = tables.without_empty_columns(details)
        self._runs = [(model, run) for model in self.models for each in model.experiments for run in each.runs]
        self._anchors = {id(run): f"run-{number}" for number, (_, run) in enumerate(self._runs, 1)}

    @classmethod
    def find(cls, paths: Iterable[str | Path]) -> "Comparison":
        """Reads each given `report.json`, and every one under each given folder, once."""
        files: dict[Path, None] = {}
        for path in (Path(path).expanduser().resolve() for path in paths):
            found = [path] if path.is_file() else sorted(path.rglob("report.json"))
            if not found:
                raise InputError(f"There is no report.json in {path}. `neurobust validate` writes one.")
            files.update(dict.fromkeys(found))
        return cls([Report.load(file) for file in files])

    @cached_property
    def _conclusions(self) -> list[tuple[str, str]]:
        """On clean accuracy only where nothing was attacked."""
        ranked = [ranking for ranking in self.rankings if ranking.threat] or self.rankings
        several = len({ranking.data for ranking in ranked}) > 1
        said = [(f"On {ranking.data}: " * several, *ranking.conclusion()) for ranking in ranked]
        return [(data + lead, trust) for data, lead, trust in said]

    @property
    def conclusion(self) -> str:
        """Who leads, and whether a paired test supports it: a line for each budget."""
        return "\n".join(tables.one_line(" ".join(filter(None, each))) for each in self._conclusions)

    def __repr__(self) -> str:
        parts = [tables.paragraph(line) for line in self.conclusion.splitlines()]
        for ranking in self.rankings:
            parts.append(f"{tables.one_line(ranking.title)}\n{tables.as_text(_narrowed(ranking.rows, 'as logged %'))}")
        return "\n\n".join(parts)

    def sections(self) -> Iterator[Section]:
        verdict = [Markup("<b>{}</b> {}").format(*each) for each in self._conclusions]
        doubted = {model: self._link(run, model.title) for model, run in reversed(self._runs) if run.findings}
        links = Markup(", ").join(reversed(doubted.values()))
        warnings = [Markup("Read the findings before trusting the figures for: {}.").format(links)] if doubted else []
        yield Section("Robustness compared", verdict=verdict, warnings=warnings, level=1)
        explained: set[str] = set()
        for number, ranking in enumerate(self.rankings, 1):
            section = self._ranked(ranking, number)
            yield replace(section, terms={key: text for key, text in section.terms.items() if key not in explained})
            explained |= set(section.terms)
        yield from curves.compared(self.models)
        words = " ".join(name for _, run in self._runs for name in attack_figures(run))
        yield Section("Single evaluations and attacks", terms.SINGLES, terms=terms.of_attacks(words))
        yield from (Section(model.title, table=self._singles(model), level=3) for model in self.models)
        rows = [{"figure": f"{row['model']}: {row['figure']}", "accuracy %": None} | _rest(row) for row in self.details]
        yield Section("", folded="Every figure, with the points of curves and the corruptions", table=rows)

    def attached(self) -> Iterator[tuple[str, Sequence[Section]]]:
        for model, run in self._runs:
            first, *rest = sections.of(run)
            yield self._anchors[id(run)], [replace(first, title=model.title), *rest]

    def _link(self, run: Evaluation, text: object) -> Markup:
        return _LINK.format(self._anchors[id(run)], text)

    def _ranked(self, ranking: Ranking, number: int) -> Section:
        rows = _narrowed(ranking.rows, "rank", "as logged %")
        for row, whole, entry in zip(rows, ranking.rows, ranking.entries, strict=True):
            row["model"] = Markup("{}.&nbsp;{}").format(whole["rank"], self._link(entry.shown.first, row["model"]))
        columns = (("robust", "robust %"), ("clean", "clean %"))
        if targeted := bool(ranking.entries[0].shown.success):
            rows = [{key: row[key] for key in ("model", "target success %")} | row for row in rows]
        drawn = (("target success", "target success %"),) if targeted else columns
        series = [(name, [row[key] for row in rows]) for name, key in drawn if key in rows[0]]
        names = [f"{each.model.title}{' (unfinished)' * bool(each.shown.first.stopped)}" for each in ranking.entries]
        label = f"{'target success' if targeted else 'accuracy'} at {ranking.threat}" if ranking.threat else "accuracy"
        charts = [Intervals(label, names, series, f"ranking-{number}")] if ranking.threat or len(rows) > 1 else []
        return Section(ranking.title, table=rows, terms=terms.of_ranking(ranking.threat, rows[0]), charts=charts)

    def _singles(self, model: Contestant) -> list[Row]:
        """Each of its experiments, with its attacks beneath where they say more than its worst case."""
        rows: list[Row] = []
        shown = [entry.shown for ranking in self.rankings for entry in ranking.entries]
        for each in sorted(model.experiments, key=lambda each: (not each.robust, each.first.threat.eps, each.percent)):
            name = Markup("<b>{}</b>").format(each.attacks) if each in shown else each.attacks
            more = [self._link(run, f"run {number}") for number, run in enumerate(each.runs[1:], 2)]
            row = {
                "evaluation": Markup(", ").join([self._link(each.first, name), *more]),
                "accuracy %": each.robust or each.clean,
                "threat": each.robust and str(each.first.threat),
                "clean %": each.robust and each.clean,
                "images": each.first.data.images,
                "warnings": each.warnings,
            }
            rows.append(row)
            figures = [attack_figures(run) for run in each.runs]
            for name in figures[0] if len(figures[0]) > 1 else ():
                if all(name in other for other in figures):
                    score = tables.score((other[name] for other in figures), each.first.data.images)
                    cell = Markup('<span class="beneath">{}</span>').format(name)
                    rows.append(dict.fromkeys(row) | {"evaluation": cell, "accuracy %": score})
        return tables.without_empty_columns(rows)

    def _files(self) -> Iterator[tuple[str, Contents]]:
        for stem, rows in (("table", self.rows), ("details", self.details)):
            yield f"{stem}.md", tables.as_markdown(rows).encode()
            yield f"{stem}.csv", tables.as_csv(rows).encode()
        clean_first = [{key: row[key] for key in ("model", "clean %")} | dict(row) for row in self.rows]
        paper = _narrowed(clean_first, *_NOT_FOR_A_PAPER)
        yield "table.tex", tables.as_latex(paper, [each.title for each in self.rankings for _ in each.rows]).encode()
        yield "details.tex", tables.as_latex(self.details).encode()


def _narrowed(rows: Sequence[Row], *dropped: str) -> list[dict[str, object]]:
    """Without these columns, those that a heading gives, and those that say nothing."""
    dropped += _IN_THE_HEADING + (("runs",) if all(row["runs"] == 1 for row in rows) else ())
    return [{key: row[key] for key in row if key not in dropped} for row in tables.without_empty_columns(rows)]


def _rest(row: Row) -> dict[str, object]:
    return {key: value for key, value in row.items() if key not in ("model", "figure")}


def _details(model: Contestant, experiment: Experiment) -> Iterator[Row]:
    first, each = experiment.first, [figures_of(run) for run in experiment.runs]
    corruptions = {"mean over corruptions", *(row.kind for row in first.corruptions)}  # which have other images
    for name in each[0]:
        values, images = [figures[name] for figures in each if name in figures], first.data.images
        yield {
            "model": model.title,
            "figure": name,
            "runs": len(values),
            "accuracy %": tables.spread(values) if name in corruptions else tables.score(values, images),
            "attacks": experiment.attacks,
            "threat": experiment.robust and str(first.threat),
            "images": None if name in corruptions else images,
        }
