"""The largest change to any pixel."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from neurobust.errors import InputError
from neurobust.threats.norm import Budget, Norm


@dataclass(frozen=True)
class Linf(Norm):
    """The largest change to any one value of an image. The default budget is 8/255."""

    usual_eps = 8 / 255
    takes_budgets = True

    def size(self, changes: Tensor) -> Tensor:
        return changes.flatten(1).abs().amax(1)

    def project(self, candidates: Tensor, images: Tensor, eps: Budget) -> Tensor:
        return candidates.clamp(images - eps, images + eps).clamp_(0, 1)

    def steepest(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def sample(self, images: Tensor, eps: float) -> Tensor:
        return eps * (2 * torch.rand_like(images) - 1)

    def budget_text(self, eps: float) -> str:
        if eps > 1:
            raise InputError(f"eps is {eps:g}, but pixels run from 0 to 1. Did you mean {eps:g}/255?")
        levels = round(eps * 255)
        return f"{levels}/255" if math.isclose(levels, eps * 255) and round(eps, 4) != eps else f"{eps:g}"
