"""Turns the state of a finished evaluation into the sections of its record."""

from collections.abc import Sequence
from typing import Any

import torch

from neurobust.evaluation import statistics
from neurobust.evaluation.worst_case import WorstCase
from neurobust.report.gallery import as_png

_GALLERY_SIZE = 10
_RULES = {"expected": statistics.expected, "majority": statistics.majority, "worst_of_n": statistics.worst_of_n}


def accuracies(state: WorstCase) -> dict[str, Any]:
    """Clean and robust accuracy under each decision rule. A deterministic model has only one."""
    labels = state.context.labels
    return {
        name: {
            "clean": statistics.estimate(rule(state.clean_predictions, labels)),
            "robust": statistics.estimate(rule(state.predictions, labels)),
        }
        for name, rule in _RULES.items()
        if state.context.target.random or name == "expected"
    }


def per_class(state: WorstCase, names: Sequence[str]) -> list[dict[str, Any]]:
    labels = state.context.labels
    counts = labels.bincount()
    clean = labels.bincount(statistics.expected(state.clean_predictions, labels)) / counts
    robust = labels.bincount(state.correct) / counts
    return [
        {"name": names[k], "images": int(counts[k]), "clean": float(clean[k]), "robust": float(robust[k])}
        for k in labels.unique().tolist()
    ]


def gallery(state: WorstCase, names: Sequence[str]) -> list[dict[str, Any]]:
    """The first images that the attacks turned from right to wrong, then the first others."""
    labels = state.context.labels
    before, after = state.clean_predictions.mode(1).values, state.predictions.mode(1).values
    turned = (before == labels) & (after != labels)
    entries = []
    for index in torch.argsort(~turned, stable=True)[: _GALLERY_SIZE if state.outcomes else 0].tolist():
        clean, attacked = state.context.images[index], state.images[index]
        difference = 0.5 + (attacked - clean) / (2 * (attacked - clean).abs().max().clamp_min(1e-12))
        classes = {"label": labels, "clean_class": before, "attacked_class": after}
        entries.append(
            {"index": index, "clean": as_png(clean), "attacked": as_png(attacked), "difference": as_png(difference)}
            | {key: names[int(each[index])] if each[index] >= 0 else "NaN" for key, each in classes.items()}
        )
    return entries
