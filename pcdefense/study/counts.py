"""Counts what happened to adversarial examples, as the paper's tables and figures do.

The examples of one image are not independent, so these are plain counts, with no interval.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from neurobust.report.record import Cost
from pcdefense.study.examples import NO_AIM, Examples
from pcdefense.study.record import ClassCounts, Counts, Path, Share


def share(holds: Tensor, among: Tensor | None = None) -> Share:
    holds = holds if among is None else holds[among]
    return Share(count=int(holds.sum()), of=len(holds))


def categories(classes: Tensor, labels: Tensor, aims: Tensor) -> dict[str, int]:
    """Table 1. A is the class aimed at, and C any other error. A right answer is B if there was an aim, else D."""
    right, aimed = classes == labels, aims != NO_AIM
    hit = aimed & (classes == aims)
    kinds = {"A": hit, "B": right & aimed, "C": ~right & ~hit, "D": right & ~aimed}
    return {name: int(holds.sum()) for name, holds in kinds.items()}


def summarise(examples: Examples, purifier: str, class_names: Sequence[str]) -> Counts:
    """One attack on one group of images."""
    verdicts, labels, turned = examples.verdicts, examples.labels, examples.turned
    given = {"attacked": verdicts.attacked, "own": verdicts.own, "purified": verdicts.defended[purifier]}
    phases = {name: classes for name, classes in given.items() if classes is not None}
    paths = Counter(map(tuple, torch.stack([classes == labels for classes in phases.values()], 1).tolist()))

    def outcomes(among: Tensor) -> dict[str, Any]:
        return {
            "fooled": share(examples.fooled, among),
            "own": None if verdicts.own is None else share(verdicts.own == labels, turned & among),
            "restored": {name: share(examples.right_behind(name), turned & among) for name in verdicts.defended},
        }

    def means(cosines: dict[str, Tensor]) -> dict[str, float | None]:
        return {name: values[turned].mean().item() if turned.any() else None for name, values in cosines.items()}

    return Counts(
        attack=examples.attack,
        group=examples.group,
        images=len(examples.origins.unique()),
        attempts=len(labels),
        **outcomes(torch.ones_like(turned)),
        restored_of_all_errors=share(examples.right_behind(purifier), examples.fooled),
        misclassified={name: share(classes != labels) for name, classes in phases.items()},
        categories={name: categories(classes, labels, examples.aims) for name, classes in phases.items()},
        paths=[Path(right=dict(zip(phases, path, strict=True)), count=paths[path]) for path in sorted(paths)],
        per_class=[ClassCounts(name=class_names[k], **outcomes(labels == k)) for k in labels.unique().tolist()],
        cosines={"toward": means(verdicts.toward), "likeness": means(verdicts.likeness)},
        cost=Cost(**{name: examples.cost[name] for name in Cost.model_fields}),
    )
