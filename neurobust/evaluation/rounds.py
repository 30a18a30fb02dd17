"""Rounds of the audit's search. Each aims at fewer pairs of an image and a wrong class than the last, for longer."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from neurobust.attacks.repaired import Repaired
from neurobust.evaluation.worst_case import WorstCase
from neurobust.inspection.repairs import Repair


@dataclass(frozen=True)
class Round:
    """Effort goes half to its steps, and half to its restarts and its reach.

    Attributes:
        steps: Of each run.
        reach: The largest gap that is aimed at.
        classes: The most classes for one image.
        share: The best class of at least this share of the images is aimed at, whatever its gap.
        opening: No class has been aimed at yet, so an image's least gap stands for all its classes.
        onward: One untargeted run from each image's worst candidate, in place of a new run toward each class.
    """

    steps: int
    reach: float
    classes: int = 9
    share: float = 0.0
    heat: float = 1.0
    restarts: int = 1
    draws: int = 1
    opening: bool = False
    onward: bool = False

    def aims(self, state: WorstCase, effort: float) -> Tensor:
        """Which of each image's rivals it aims at."""
        gaps, wider = gaps_of(state), max(math.sqrt(effort), 1)
        nearest, ranks = gaps.amin(1, keepdim=True), ranks_of(gaps)
        if self.opening:
            return (nearest < self.reach * wider) | ((ranks < self.classes) & nearest.isfinite())
        # An image that is wrong on most draws gains nothing from a second class.
        classes = torch.where(nearest > -0.1 * state.context.target.random, self.classes, 1)
        closest = min(self.share * wider, 1) * nearest.isfinite().sum() > ranks_of(nearest.T).T
        return ((gaps < self.reach * math.sqrt(wider)) & (ranks < classes)) | (closest & (ranks == 0))

    def attack(self, repair: Repair, effort: float) -> Repaired:
        root = math.sqrt(effort)
        steps = max(round(self.steps * min(effort, root)), min(self.steps, 8))
        restarts = round(self.restarts * max(root, 1)) if steps > 50 and not self.onward else 1
        return Repaired(repair, steps, not self.onward, self.draws, restarts, self.heat, self.onward)


OPENING = Round(4, 1.0, classes=3, opening=True)
DETERMINISTIC = (
    Round(15, 0.5, share=0.3),
    Round(50, 0.25, share=0.1, heat=1.4),
    Round(150, 0.12, share=0.02, heat=0.7),
    Round(200, 0.05, restarts=2),
)
RANDOM = (
    Round(30, 0.5, classes=3),
    Round(60, 0.3, classes=2),
    Round(60, 0.25, heat=0.5, onward=True),
    Round(100, 0.12, heat=0.5, draws=2, onward=True),
)
COSTLY = (Round(5, 1.0, classes=5), Round(15, 0.2, classes=2), Round(30, 0.08, classes=1))


def gaps_of(state: WorstCase) -> Tensor:
    """For each image and rival class, the lead that is still missing, as a share of what attacks have gained."""
    gaps, left = torch.full_like(state.leads, math.inf), state.unbroken()
    if len(left):
        gains = (state.leads.amax(1) - state.clean_leads.amax(1))[left]
        gaps[left] = -state.leads[left] / gains.maximum(gains.median()).clamp_min(1e-30)[:, None]
    return gaps


def ranks_of(rows: Tensor) -> Tensor:
    """Each value's place in its row, from 0 for the least."""
    return rows.argsort(dim=1, stable=True).argsort(1)
