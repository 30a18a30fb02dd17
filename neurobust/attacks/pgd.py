"""PGD, on the model's own gradient or on that of a stand-in."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from neurobust.attacks import losses
from neurobust.attacks.ascent import ascend, falling_steps, stop_margin
from neurobust.attacks.base import Attack
from neurobust.attacks.losses import targeted, untargeted
from neurobust.errors import InputError
from neurobust.inspection.target import Target
from neurobust.runtime.settings import at_least, one_of
from neurobust.threats import Norm, Threat


@dataclass(frozen=True)
class PGD(Attack):
    """Projected gradient ascent with expectation over transformation (Madry et al.; Athalye et al.).

    Args:
        steps: Steps in each run.
        draws: Draws of a random model that each gradient is averaged over, EoT. A deterministic model gets one.
        restarts: Runs from new random starts.
        targets: Aim each restart in turn at each of this many of the likeliest wrong classes. 0 aims at none.
        loss: What an untargeted run climbs. log_odds has cross-entropy's direction, and never saturates.
        step_size: A constant step, as a share of eps. The default falls from eps to 0 along a cosine.
        momentum: Share of the previous direction that each step keeps.
    """

    norms = (Norm,)
    takes_targets = True
    steps: int = 20
    draws: int = 5
    restarts: int = 1
    targets: int = 0
    loss: Literal["log_odds", "margin"] = "log_odds"
    step_size: float | None = None
    momentum: float = 0.5

    def __post_init__(self) -> None:
        at_least(1, steps=self.steps, draws=self.draws, restarts=self.restarts)
        at_least(0, targets=self.targets)
        one_of(("log_odds", "margin"), loss=self.loss)
        if not 0 <= self.momentum < 1 or not (self.step_size is None or self.step_size > 0):
            raise InputError("momentum must be at least 0 and below 1, and step_size above 0.")

    @property
    def step_sizes(self) -> list[float]:
        return falling_steps(self.steps, 1.0) if self.step_size is None else [self.step_size] * self.steps

    def perturb(self, target: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        return self.search(target, target, images, labels, threat)

    def search(self, guide: Target, judge: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        """Climbs on `guide`, and keeps for each image the run that does most harm to `judge`."""
        aims = labels[None]  # unused unless there are targets
        if self.targets:
            aims = losses.rivals(judge.logits(images, self.draws).mean(0), labels).T[: self.targets]
        runs = aims.repeat(self.restarts, 1)
        # A stand-in is climbed to the end, since its confidence is what carries over.
        direct, choosing = guide is judge, guide is not judge and len(runs) > 1
        enough = stop_margin(judge, images, labels) if direct or choosing else torch.zeros_like(images[:, 0, 0, 0])
        best, best_margin = images.clone(), torch.full_like(enough, -math.inf)
        while len(runs) and len(todo := torch.where(best_margin <= enough)[0]):
            together = max(guide.batch_size // (len(todo) * guide.draws(self.draws)), 1)  # runs that fill one batch
            now, runs = runs[:together, todo], runs[together:]
            each = todo.repeat(len(now))
            x, y, stop = images[each], labels[each], enough[each] if direct else None
            loss = targeted(y, now.flatten()) if self.targets else untargeted(y, self.loss)
            start = threat.random_start(x)
            found, margin = ascend(guide, x, y, threat, loss, start, self.step_sizes, self.draws, self.momentum, stop)
            if choosing:
                margin = losses.margin(judge.logits(found, self.draws), y).mean(0).nan_to_num(math.inf)
            margin, run = margin.view_as(now).max(0)
            (better,) = torch.where(margin >= best_margin[todo])
            best[todo[better]] = found.unflatten(0, now.shape)[run[better], better]
            best_margin[todo[better]] = margin[better]
        return best
