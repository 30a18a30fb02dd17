"""The Euclidean length of a change."""

from dataclasses import dataclass

import torch
from torch import Tensor

from neurobust.threats.norm import Budget, Norm, per_image


@dataclass(frozen=True)
class L2(Norm):
    """The Euclidean length of the change to an image. The default budget is 0.5."""

    usual_eps = 0.5
    annealing_heat = 4.5  # an attack spends the budget on a few pixels, and a random change spreads it over all
    takes_budgets = True

    def size(self, changes: Tensor) -> Tensor:
        return changes.flatten(1).norm(dim=1)

    def project(self, candidates: Tensor, images: Tensor, eps: Budget) -> Tensor:
        # Clipping first spends none of the budget outside the box, and shrinking cannot leave it again.
        change = candidates.clamp(0, 1) - images
        return (images + change * (eps / per_image(self.size(change)).clamp_min(1e-30)).clamp_max(1)).clamp_(0, 1)

    def steepest(self, gradient: Tensor) -> Tensor:
        gradient = gradient / per_image(gradient.flatten(1).abs().amax(1)).clamp_min(1e-37)  # its square may underflow
        return gradient / per_image(self.size(gradient)).clamp_min(1e-30)

    def sample(self, images: Tensor, eps: float) -> Tensor:
        return eps * torch.rand_like(images[:, :1, :1, :1]) * self.steepest(torch.randn_like(images))
