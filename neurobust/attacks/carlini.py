"""The L2 attack of Carlini and Wagner."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from neurobust.attacks import losses
from neurobust.attacks.ascent import stop_margin
from neurobust.attacks.base import Attack
from neurobust.inspection.target import Target
from neurobust.runtime.settings import at_least
from neurobust.threats import Threat


@dataclass(frozen=True)
class CarliniWagner(Attack):
    """Minimises |x' - x|^2 + c max(confidence - margin, 0) over x' = (tanh w + 1) / 2, and keeps the closest success.

    It seeks the nearest error however far that is; the evaluator then pulls it inside the budget.

    Args:
        steps: Adam steps for each value of c.
        learning_rate: Adam's step size.
        constant: The first value of c.
        searches: Values of c tried. It grows tenfold until an image is broken, and is then bisected.
        confidence: The margin that counts as success, kappa.
        targets: Aim at each of this many of the likeliest wrong classes, all in one batch. 0 aims at none.
        draws: Draws of a random model that each step is averaged over.
    """

    takes_targets = True
    steps: int = 100
    learning_rate: float = 0.1
    constant: float = 1.0
    searches: int = 5
    confidence: float = 0.0
    targets: int = 0
    draws: int = 5

    def __post_init__(self) -> None:
        at_least(1, steps=self.steps, searches=self.searches, draws=self.draws)
        at_least(0, confidence=self.confidence, targets=self.targets)
        at_least(1e-12, learning_rate=self.learning_rate, constant=self.constant)

    def perturb(self, target: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        if not self.targets:
            return self.nearest(target, images, labels, aimed=False)[0]
        aims = losses.rivals(target.logits(images, self.draws).mean(0), labels)[:, : self.targets]
        found, distances = self.nearest(target, images.repeat_interleave(aims.shape[1], 0), aims.flatten(), aimed=True)
        closest = distances.view_as(aims).argmin(1)
        return found.unflatten(0, aims.shape)[torch.arange(len(images), device=images.device), closest]

    def nearest(self, target: Target, images: Tensor, classes: Tensor, aimed: bool) -> tuple[Tensor, Tensor]:
        """Moves each image into its class if `aimed`, and out of it otherwise.

        Returns:
            The closest success and its squared distance; where there was none, the last attempt and infinity.
        """
        sign = -1 if aimed else 1
        needed = self.confidence + stop_margin(target, images, classes)
        best, best_distance = images.clone(), torch.full_like(needed, math.inf)
        constant = torch.full_like(needed, self.constant)
        low, high = torch.zeros_like(needed), torch.full_like(needed, math.inf)

        def shortfall(logits: Tensor, index: Tensor) -> Tensor:
            return constant[index] * (needed[index] - sign * losses.margin(logits, classes[index])).relu()

        for _ in range(self.searches):
            w = (0.999 * (2 * images - 1)).atanh()  # finite, so that pixels at 0 or 1 can move
            optimizer, succeeded = torch.optim.Adam([w], self.learning_rate), torch.zeros_like(needed, dtype=torch.bool)
            for _ in range(self.steps):
                x = (w.tanh() + 1) / 2
                logits, gradient = target.gradient(x, shortfall, self.draws)
                success = sign * losses.margin(logits, classes).mean(0) > needed
                distance = (x - images).square().sum((1, 2, 3))
                closer = success & (distance < best_distance)
                best[closer], best_distance[closer] = x[closer], distance[closer]
                succeeded |= success
                w.grad = (gradient.nan_to_num(0) + 2 * (x - images)) * 2 * x * (1 - x)
                optimizer.step()
            best[best_distance.isinf()] = x[best_distance.isinf()]
            low, high = torch.where(succeeded, low, constant), torch.where(succeeded, constant, high)
            constant = torch.where(high.isinf(), 10 * constant, (low + high) / 2)
        return best, best_distance
