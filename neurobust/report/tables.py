"""Tables made from records, and their text formats. Users' names stay text in each."""

import csv
import io
import re
import statistics
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from neurobust.storage.files import replacing

Record = Mapping[str, Any]

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
_LATEX |= {"`": r"\textasciigrave{}"} | {char: "\\" + char for char in "&%$#_{}"}
# Control characters, line separators, overrides of the writing direction, and bytes of a file name that are not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]+")
# Where a spreadsheet would start a formula, full-width signs included. In many locales it splits cells at semicolons.
_FORMULA = re.compile(r"(?:^|(?<=;))(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_COSTS = (("images", "images seen", ",.0f"), ("seconds", "seconds", ",.1f"), ("cpu_seconds", "CPU seconds", ",.1f"))


class Spread(NamedTuple):
    """A mean over runs, in percent, and the sample standard deviation if there are several."""

    mean: float
    deviation: float | None

    def __str__(self) -> str:
        return f"{self.mean:.1f}" + ("" if self.deviation is None else f" ± {self.deviation:.1f}")


Row = dict[str, str | int | Spread | None]


def percent(estimate: Mapping[str, float]) -> str:
    return f"{estimate['value']:.1%} ({100 * estimate['low']:.1f} to {100 * estimate['high']:.1f})"


def corruption_mean(record: Record) -> float:
    """Each kind and severity counts the same."""
    return statistics.fmean(row["accuracy"]["value"] for row in record["corruptions"])


def logged_accuracy(record: Record) -> float | None:
    """The lowest figure that another library claimed for its own attack."""
    return min(
        (row["logged_accuracy"] for row in record["attacks"] if row["logged_accuracy"] is not None), default=None
    )


def spread(values: Sequence[float]) -> Spread:
    return Spread(100 * statistics.fmean(values), 100 * statistics.stdev(values) if len(values) > 1 else None)


def comparison(groups: Sequence[Sequence[Record]]) -> list[Row]:
    """One row for each group of runs. A figure that was not measured is None."""
    rows: list[Row] = []
    for runs in groups:
        first, figures = runs[0], [run["accuracy"]["expected"] for run in runs]
        attacked = bool(first["attacks"]) or first["suite"] != "custom"
        corrupted = [corruption_mean(run) for run in runs if run["corruptions"]]
        logged = [figure for run in runs if (figure := logged_accuracy(run)) is not None]
        rows.append(
            {
                "model": str(first["name"]),
                "weights": first["model"].get("weights_in_use"),
                "draws averaged": draws if (draws := first["model"]["averaged_draws"]) > 1 else None,
                "data": f"{first['data']['name']}, {first['data']['split']}",
                "images": first["data"]["images"],
                "threat": first["threat"]["text"] if attacked else None,
                "attacks": first["suite"] if attacked else None,
                "runs": len(runs),
                "clean %": spread([each["clean"]["value"] for each in figures]),
                "robust %": spread([each["robust"]["value"] for each in figures]) if attacked else None,
                "as logged %": spread(logged) if logged else None,
                "corrupted %": spread(corrupted) if corrupted else None,
                "warnings": sum(len(run["warnings"]) for run in runs),
            }
        )
    return without_empty_columns(rows)


def without_empty_columns(rows: Sequence[Row]) -> list[Row]:
    return [{key: row[key] for key in row if any(other[key] is not None for other in rows)} for row in rows]


def figures_of(record: Record) -> dict[str, float]:
    """Every accuracy of an evaluation, by a name that is the same in its repeats."""
    headline = record["accuracy"]["expected"]
    figures = {"clean": headline["clean"]["value"]}
    for attack in record["attacks"] if record["suite"] != "audit" else ():  # the audit's stages vary from run to run
        name = attack["name"] + (" (the attack)" if attack["name"] in ("clean", "worst case") else "")
        figures[name] = attack["accuracy"]["value"]
        if attack["logged_accuracy"] is not None:
            figures[f"{name}, as logged"] = attack["logged_accuracy"]
    if record["attacks"]:
        figures["worst case"] = headline["robust"]["value"]
    for curve, points in record["curves"].items():
        figures |= {f"{curve} {point['at']:.4g}": point["accuracy"]["value"] for point in points}
    for kind in dict.fromkeys(row["kind"] for row in record["corruptions"]):
        figures[kind] = corruption_mean({"corruptions": [row for row in record["corruptions"] if row["kind"] == kind]})
    if record["corruptions"]:
        figures["mean over corruptions"] = corruption_mean(record)
    return figures


def details(groups: Sequence[Sequence[Record]], titles: Sequence[str]) -> list[Row]:
    """One row for each figure of each group: by attack, point of a curve and corruption."""
    rows: list[Row] = []
    for runs, title in zip(groups, titles, strict=True):
        each = [figures_of(run) for run in runs]
        for name in each[0]:
            values = [figures[name] for figures in each if name in figures]
            rows.append({"model": title, "figure": name, "runs": len(values), "accuracy %": spread(values)})
    return rows


def training_stages(cost: Record | None, stage: str = "this model") -> list[Row]:
    """What the model's own training cost, then each run that it took weights from."""
    cost = cost or {}
    figures = {title: format(cost[key], form) if key in cost else "unknown" for key, title, form in _COSTS}
    rows: list[Row] = [{"training of": stage, **figures}]
    for name, source in cost.get("sources", {}).items():
        rows += training_stages(source, f"its {name}" if stage == "this model" else f"{stage}'s {name}")
    return rows


def mean_noise(runs: Sequence[Record]) -> list[tuple[float, float]]:
    """Each level of noise, with the runs' mean accuracy at it."""
    levels = zip(*(run["curves"].get("noise", ()) for run in runs), strict=True)
    return [(points[0]["at"], statistics.fmean(point["accuracy"]["value"] for point in points)) for points in levels]


def _one_line(value: object) -> str:
    return "" if value is None else _UNPRINTABLE.sub(" ", str(value))


def _cells(rows: Sequence[Row]) -> list[list[str]]:
    """The header and the rows as text."""
    return [[_one_line(value) for value in line] for line in (rows[0], *(row.values() for row in rows))]


def as_text(rows: Sequence[Row]) -> str:
    cells = _cells(rows)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def as_markdown(rows: Sequence[Row]) -> str:
    cells = [[re.sub(r"[\\`*_\[\]<>|&~$!:@]|(?<=www)\.", r"\\\g<0>", cell) for cell in line] for line in _cells(rows)]
    cells.insert(1, ["---"] * len(cells[0]))
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def as_latex(rows: Sequence[Row]) -> str:
    def escaped(cell: str) -> str:
        return re.sub("-(?=-)", "-{}", cell.translate(str.maketrans(_LATEX)))  # two hyphens would become a dash

    lines = [" & ".join(map(escaped, line)) + r" \\" for line in _cells(rows)]
    start = r"\begin{tabular}{" + "l" * len(rows[0]) + "}"
    return "\n".join([start, r"\hline", lines[0], r"\hline", *lines[1:], r"\hline", r"\end{tabular}", ""])


def as_csv(rows: Sequence[Row]) -> str:
    """Means and deviations get a column each. A name that a spreadsheet would run gets an apostrophe in front."""
    flat = []
    for row in rows:
        cells: dict[str, Any] = {}
        for key, value in row.items():
            if key.endswith("%"):
                cells[key], cells[f"{key} deviation"] = value if isinstance(value, Spread) else (None, None)
            else:
                cells[key] = _FORMULA.sub("'", _one_line(value)) if isinstance(value, str) else value
        flat.append(cells)
    file = io.StringIO()
    csv.writer(file).writerows(_cells(flat))
    return file.getvalue()


def save(rows: Sequence[Row], stem: Path) -> None:
    """Writes the table to that path with `.md`, `.csv` and `.tex` added."""
    for suffix, render in (("md", as_markdown), ("csv", as_csv), ("tex", as_latex)):
        with replacing(stem.with_name(f"{stem.name}.{suffix}")) as file:
            file.write(render(rows).encode())


def summary(record: Record) -> str:
    """One evaluation, for a terminal."""
    figures = record["accuracy"]["expected"]
    lines = [("clean", percent(figures["clean"]))]
    for attack in record["attacks"]:
        logged = attack["logged_accuracy"]
        suffix = "" if logged is None else f" re-scored; its own log says {logged:.1%}"
        lines.append((attack["name"], percent(attack["accuracy"]) + suffix))
    if record["attacks"]:
        lines.append(("robust: the worst case", percent(figures["robust"])))
    lines += [(f"noise of {p['at']:g}", percent(p["accuracy"])) for p in record["curves"].get("noise", ())]
    if record["corruptions"]:
        lines.append(("mean over corruptions", f"{corruption_mean(record):.1%}"))
    data = record["data"]
    title = f"{record['name']}, {record['threat']['text']}"
    if weights := record["model"].get("weights_in_use"):
        lines.append(("weights", weights))
    table = as_text([{title: name, f"{data['images']} images, {data['split']}": figure} for name, figure in lines])
    warnings = [textwrap.fill(f"WARNING: {_one_line(warning)}", 100) for warning in record["warnings"]]
    return "\n\n".join([table, *warnings])
