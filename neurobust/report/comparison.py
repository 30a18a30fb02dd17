"""Many runs in one table, with mean and deviation over seeds."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PurePath
from statistics import fmean

from markupsafe import Markup

from neurobust.errors import InputError
from neurobust.report import sections, tables
from neurobust.report.charts import Chart
from neurobust.report.page import Page, Section
from neurobust.report.record import Evaluation, corruption_mean
from neurobust.report.result import Report
from neurobust.report.tables import Row, spread


class Comparison(Page):
    """Reports side by side. Those that differ only in their seeds share a row.

    `save` writes `report.html`, and `table` and `details` as Markdown, CSV and LaTeX.
    """

    def __init__(self, reports: Sequence[Report]) -> None:
        groups = _grouped([report.typed for report in reports])
        # Rows that would look alike differ in some setting, so number them as their sections on the page are.
        names = [runs[0].name for runs in groups]
        titles = [name if names.count(name) == 1 else f"{name} [{number}]" for number, name in enumerate(names, 1)]
        self.groups = list(zip(titles, groups, strict=True))
        self.rows = tables.without_empty_columns([_row(*group) for group in self.groups])
        self.details = [row for group in self.groups for row in _details(*group)]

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

    def __repr__(self) -> str:
        return tables.as_text(self.rows)

    def sections(self) -> Iterator[Section]:
        every = list(enumerate((title, run) for title, runs in self.groups for run in runs))
        links = [Markup('<a href="#run-{}">{}</a>').format(k, title) for k, (title, run) in every if run.findings]
        warning = "Read the findings before trusting the figures for: " + Markup(", ").join(links) + "."
        lead = (
            "Robust accuracy is each image's worst case over the attacks run, and is an upper bound. "
            "± is the standard deviation over runs that differ only in their seeds."
        )
        yield Section("Robustness compared", lead, warnings=[warning] if links else [], table=self.rows, level=1)
        curves = []
        for title, runs in self.groups:
            if levels := list(zip(*(run.curves["noise"] for run in runs), strict=True)):
                curves.append((title, [(each[0].at, fmean(p.accuracy.value for p in each)) for each in levels]))
        if curves:
            chart = Chart("Accuracy", "standard deviation of the noise", curves, limits=(None, None))
            yield Section("Accuracy under Gaussian noise", charts=[chart])
        yield Section("", folded="By attack, point of a curve and corruption", table=self.details)
        for k, (title, run) in every:
            first, *rest = sections.of(run)
            yield from [replace(first, title=title, anchor=f"run-{k}"), *rest]

    def _save_data(self, folder: Path) -> None:
        tables.save(self.rows, folder / "table")
        tables.save(self.details, folder / "details")


def _grouped(records: Sequence[Evaluation]) -> list[list[Evaluation]]:
    """Runs that differ only in their seeds, in groups. Only a repeat that gave the very same figures is left out."""
    experiments: dict[str, dict[str, Evaluation]] = {}
    for run in records:
        corruptions = [(row.kind, row.severity, row.images) for row in run.corruptions]
        points = [(name, point.at) for name, curve in run.curves.items() for point in curve]
        key = repr([run.group, run.neurobust_version, run.unlabelled, corruptions, points, run.model.weights_in_use])
        outcome = repr([run.model.weights, run.model.behaviour, run.seed, figures_of(run), run.warnings])
        experiments.setdefault(key, {}).setdefault(outcome, run)
    groups: list[list[Evaluation]] = []
    for runs in experiments.values():
        found: list[list[Evaluation]] = []
        # By file name, so that each seed's best.ckpt meets the others' best.ckpt.
        for run in sorted(runs.values(), key=lambda run: PurePath(run.model.checkpoint or "").name):
            if group := next((each for each in found if all(_are_seeds(run, other) for other in each)), None):
                group.append(run)
            else:
                found.append([run])
        groups += found
    return groups


def _are_seeds(first: Evaluation, second: Evaluation) -> bool:
    """Whether one experiment's runs are the same model attacked at two seeds, or come from two training runs."""
    if first.model.weights == second.model.weights:
        return first.model.behaviour == second.model.behaviour and first.seed != second.seed
    return first.model.training_seed is None or first.model.training_seed != second.model.training_seed


def _row(title: str, runs: Sequence[Evaluation]) -> Row:
    """A figure that was not measured is None."""
    first = runs[0]
    attacked = first.headline.robust is not None
    return {
        "model": title,
        "weights": first.model.weights_in_use,
        "draws averaged": first.model.averaged_draws if first.model.averaged_draws > 1 else None,
        "data": f"{first.data.name}, {first.data.split}",
        "images": first.data.images,
        "threat": first.threat.text if attacked else None,
        "attacks": first.suite if attacked else None,
        "runs": len(runs),
        "clean %": spread(run.headline.clean.value for run in runs),
        "robust %": spread(run.headline.robust.value for run in runs if run.headline.robust),
        "as logged %": spread(run.logged_accuracy for run in runs),
        "corrupted %": spread(corruption_mean(run.corruptions) for run in runs if run.corruptions),
        "warnings": sum(len(run.findings) for run in runs),
    }


def figures_of(run: Evaluation) -> dict[str, float]:
    """Every accuracy of an evaluation, by a name that is the same in its repeats."""
    figures = {"clean": run.headline.clean.value}
    for attack in run.attacks if run.suite != "audit" else ():  # the audit's stages vary from run to run
        name = attack.name + (" (the attack)" if attack.name in ("clean", "worst case") else "")
        figures[name] = attack.accuracy.value
        if attack.logged_accuracy is not None:
            figures[f"{name}, as logged"] = attack.logged_accuracy
    if run.headline.robust:
        figures["worst case"] = run.headline.robust.value
    figures |= {f"{name} {point.at:.4g}": point.accuracy.value for name, curve in run.curves.items() for point in curve}
    figures |= {row.kind: corruption_mean(run.corruptions, row.kind) for row in run.corruptions}
    return figures | ({"mean over corruptions": corruption_mean(run.corruptions)} if run.corruptions else {})


def _details(title: str, runs: Sequence[Evaluation]) -> Iterator[Row]:
    each = [figures_of(run) for run in runs]
    for name in each[0]:
        values = [figures[name] for figures in each if name in figures]
        yield {"model": title, "figure": name, "runs": len(values), "accuracy %": spread(values)}
