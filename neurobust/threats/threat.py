"""The threat model: how far an attacker may move an image."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from neurobust.errors import InputError
from neurobust.threats.l2 import L2
from neurobust.threats.linf import Linf
from neurobust.threats.norm import Norm

_BY_NAME = {norm.name: norm for norm in (Linf(), L2())}


@dataclass(frozen=True)
class Threat:
    """Every image in [0, 1] within `eps` of the clean one."""

    norm: Norm
    eps: float

    @classmethod
    def parse(cls, norm: Norm | str, eps: float | str | None) -> "Threat":
        """Takes the settings as people write them: `Linf`, `8/255`, or no `eps` for the usual CIFAR budget."""
        if not isinstance(norm, Norm):
            if str(norm).lower() not in _BY_NAME:
                raise InputError(f"norm must be {' or '.join(_BY_NAME)}, or a Norm of your own, not {norm!r}.")
            norm = _BY_NAME[norm.lower()]
        try:
            text = str(norm.usual_eps if eps is None else float(eps) if not isinstance(eps, str) else eps)
            above, slash, below = text.partition("/")
            value = float(above) / float(below) if slash else float(above)
        except (ValueError, TypeError, ZeroDivisionError):
            raise InputError(f"eps must be a number or a fraction such as 8/255, not {eps!r}.") from None
        if not 0 <= value < math.inf:
            raise InputError(f"eps must be a finite number, 0 or more, not {eps}.")
        norm.budget_text(value)
        return cls(norm, value)

    def __str__(self) -> str:
        return f"{type(self.norm).__name__} {self.norm.budget_text(self.eps)}"

    def scaled(self, factor: float) -> "Threat":
        return Threat(self.norm, self.eps * factor)

    def diameter(self, images: Tensor) -> float:
        """The budget that allows any image of this shape."""
        return float(self.norm.size(torch.ones(1, *images.shape[1:])))

    def project(self, candidates: Tensor, images: Tensor) -> Tensor:
        """Brings candidates inside the budget and [0, 1]."""
        return self.norm.project(candidates, images, self.eps)

    def steepest(self, gradient: Tensor) -> Tensor:
        """The change of size 1 that gains most along `gradient`."""
        return self.norm.steepest(gradient)

    def random_start(self, images: Tensor) -> Tensor:
        return self.project(images + self.norm.sample(images, self.eps), images)

    def enforce(self, candidates: Tensor, images: Tensor) -> Tensor:
        """`project`, checked against the norm's own measure, so that no report states a budget that was not kept."""
        inside = self.project(torch.where(candidates.isnan(), images, candidates), images)
        size, rounding = self.norm.size(inside - images).max(), 1e-6 * self.diameter(images)
        if not (size <= 1.0001 * self.eps + rounding) & (inside.min() >= 0) & (inside.max() <= 1):
            raise InputError(f"{type(self.norm).__name__}.project left [0, 1] or {self}: a change has size {size:g}.")
        return inside
