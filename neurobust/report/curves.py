"""Accuracy against the budget, the steps or the noise: of one evaluation, and of several side by side."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

import numpy as np

from neurobust.report.charts import Chart, Ticks
from neurobust.report.grouping import Contestant, Experiment
from neurobust.report.page import Section
from neurobust.report.record import Budget, Estimate, Evaluation

_Line = list[tuple[float, Estimate]]
_NOISE = "standard deviation of Gaussian noise"
_MOST_STAIRS = 300


def least_changes(run: Evaluation) -> list[float] | None:
    """Each image's, if they were sought. It is infinite where none was found."""
    if run.least_change is None or run.per_image is None:
        return None
    return [math.inf if size is None else size for size in run.per_image.distance]


def accuracy_by_budget(least: Sequence[float]) -> list[tuple[float, float]]:
    """0 and each budget at which an image breaks, with the share of images whose least change is larger."""
    ordered = np.sort(least)
    budgets = np.unique([0, *ordered[np.isfinite(ordered)]])
    left = len(ordered) - np.searchsorted(ordered, budgets, side="right")
    return list(zip(budgets.tolist(), (left / len(ordered)).tolist(), strict=True))


def _stairs(runs: Sequence[Evaluation]) -> _Line:
    """The mean curve of these runs' least changes. Leaving out stairs only raises it, so it stays an upper bound."""
    least = [size for run in runs for size in least_changes(run) or ()]
    points = accuracy_by_budget(least) if least else []
    points = points[: -1 : 1 + len(points) // _MOST_STAIRS] + points[-1:]
    if points and points[-1][0] < runs[0].threat.eps:
        points.append((runs[0].threat.eps, points[-1][1]))
    return [(at, Estimate.of(share, runs[0].data.images)) for at, share in points]


def _swept(runs: Sequence[Evaluation], name: str) -> _Line:
    """The mean of these runs' sweeps, which have the same points."""
    if len(runs) == 1:
        return [(point.at, point.accuracy) for point in runs[0].curves[name]]
    levels = zip(*(run.curves[name] for run in runs), strict=True)
    return [(each[0].at, Estimate.of(fmean(p.accuracy.value for p in each), runs[0].data.images)) for each in levels]


def _chart(
    name: str, label: str, lines: Sequence[tuple[str, _Line]], ticks: Ticks, stairs: Budget | None = None
) -> Chart:
    """`stairs` is the threat of the least changes that the lines are made from, if they are."""
    shown = "Target not reached" if stairs and stairs.targeted else "Accuracy"
    series = [(title, [(at, each.value, each.low, each.high) for at, each in line]) for title, line in lines]
    return Chart(shown, label, series, name=name, ticks=ticks, stairs=bool(stairs))


def _budget_axis(threat: Budget) -> tuple[str, Ticks]:
    label = f"{threat.text.partition(' ')[0]} budget" + str(threat).removeprefix(threat.text)
    return label, "levels" if threat.in_levels else "plain"


def of(run: Evaluation) -> Section | None:
    """The section of one report."""
    budget, ticks = _budget_axis(run.threat)
    axes: dict[str, tuple[str, str, Ticks]] = {
        "eps": ("budget", budget, ticks),
        "steps": ("steps", "steps of the gradient attack alone", "whole"),
        "noise": ("noise", _NOISE, "plain"),
    }
    charts, rows, note = [], [], "Each band is the 95% interval."
    if line := _stairs([run]):
        charts.append(_chart("least-change", budget, [("", line)], ticks, stairs=run.threat))
        note += " The stairs give, at every budget, the share of images whose least change found is larger."
    for sweep, (name, label, ticks) in axes.items():
        if line := _swept([run], sweep):
            charts.append(_chart(name, label, [("", line)], ticks))
            text = run.threat.size_text if sweep == "eps" else "{:g}".format
            rows += [{"point": f"{label}: {text(at)}", "accuracy": accuracy} for at, accuracy in line]
    folded = "Their points, with 95% intervals" if rows else ""
    return Section("Curves", note, charts=charts, folded=folded, table=rows) if charts else None


def compared(models: Sequence[Contestant]) -> Iterator[Section]:
    """A chart for each data set and axis. A model's line is from its evaluation of that kind with the most images."""
    kinds: dict[tuple[str, str, str], dict[str, tuple[_Line, Experiment]]] = {}
    for model in models:
        for each in sorted(model.experiments, key=lambda each: (each.first.data.images, -each.percent)):
            data, budget = f"{each.first.data.name}, {each.first.data.split}", _budget_axis(each.first.threat)[0]
            lines = {"least-change": _stairs(each.runs), "budget": _swept(each.runs, "eps")}
            for kind, line in (lines | {"noise": _swept(each.runs, "noise")}).items():
                if line:
                    title = model.title + " (unfinished)" * bool(each.first.stopped and kind != "noise")
                    kinds.setdefault((kind, data, _NOISE if kind == "noise" else budget), {})[title] = (line, each)
    for number, ((kind, data, label), found) in enumerate(sorted(kinds.items(), key=lambda item: item[0]), 1):
        (_, first), *_ = found.values()
        ticks: Ticks = "plain" if kind == "noise" else _budget_axis(first.first.threat)[1]
        named = [(title, line) for title, (line, _) in found.items()]
        chart = _chart(f"{kind}-{number}", label, named, ticks, first.first.threat if kind == "least-change" else None)
        title = "Accuracy under Gaussian noise" if kind == "noise" else f"{chart.title} against budget"
        yield Section(title, f"{data}. Each band is the 95% interval.", charts=[chart])
