"""The sum of the changes to all pixels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from neurobust.threats.norm import Budget, Norm, per_image

_BISECTIONS = 12
_STEP = 2.0  # of the pixel with the steepest slope, in ranges of a pixel


@dataclass(frozen=True)
class L1(Norm):
    """The sum of the absolute changes to an image's values. The default budget is 12."""

    usual_eps = 12.0
    annealing_heat = 6.0  # an attack spends the budget on the pixels that matter, and a random change on any
    rugged = takes_budgets = True

    def size(self, changes: Tensor) -> Tensor:
        return changes.flatten(1).abs().sum(1)

    def project(self, candidates: Tensor, images: Tensor, eps: Budget) -> Tensor:
        """The nearest point of the ball within [0, 1] (Croce and Hein, 2021): each change less one amount, clipped."""
        change = candidates - images
        wanted, room = change.abs(), torch.where(change > 0, 1 - images, images)

        def shrunk(amount: Tensor) -> tuple[Tensor, Tensor]:
            left = (wanted - amount).clamp_min_(0).clamp_max_(room)
            return left, left.sum((1, 2, 3), keepdim=True)

        high = wanted.amax((1, 2, 3), keepdim=True)
        low = torch.zeros_like(high)
        for _ in range(_BISECTIONS):
            fits = shrunk(middle := (low + high) / 2)[1] <= eps
            low, high = torch.where(fits, low, middle), torch.where(fits, middle, high)
        (less, below), (more, above) = shrunk(high), shrunk(low)
        share = torch.where(above <= eps, 1, (eps - below) / (above - below))
        return (images + less.lerp_(more, share).copysign_(change)).clamp_(0, 1)

    def steepest(self, gradient: Tensor) -> Tensor:
        flat = gradient.flatten(1)
        return (
            torch.zeros_like(flat).scatter_(1, flat.abs().argmax(1, keepdim=True), 1).view_as(gradient)
            * gradient.sign()
        )

    def step(self, gradient: Tensor, eps: Budget) -> Tensor:
        """The steepest change moves one pixel further than it can go. This moves all, and `project` then chooses."""
        scaled = gradient / per_image(gradient.flatten(1).abs().amax(1)).clamp_min(1e-37)
        return _STEP * (eps / (1 + eps)) * scaled

    def sample(self, images: Tensor, eps: float) -> Tensor:
        change = torch.randn_like(images) ** 7  # heavy tails, since an attack spends this budget on a few pixels
        return eps * change / per_image(self.size(change)).clamp_min(1e-30)
