"""The threat model: how far an attacker may move an image."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from neurobust.errors import InputError
from neurobust.threats.l1 import L1
from neurobust.threats.l2 import L2
from neurobust.threats.linf import Linf
from neurobust.threats.norm import Norm, per_image

_BY_NAME = {norm.name: norm for norm in (Linf(), L2(), L1())}
_LEVELS = 255
_BISECTIONS = 8


@dataclass(frozen=True)
class Threat:
    """Every image in [0, 1] within `eps` of the clean one.

    Attributes:
        targeted: An attack succeeds only by the class that is given for each image.
        quantize: Its pixels must be multiples of 1/255, as in an 8-bit file.
    """

    norm: Norm
    eps: float
    targeted: bool = False
    quantize: bool = False

    @classmethod
    def parse(
        cls, norm: Norm | str, eps: float | str | None, targeted: bool = False, quantize: bool = False
    ) -> "Threat":
        """Takes the settings as people write them: `Linf`, `8/255`, or no `eps` for the usual CIFAR budget."""
        if not isinstance(norm, Norm):
            if str(norm).lower() not in _BY_NAME:
                raise InputError(f"norm must be {', '.join(_BY_NAME)}, or a Norm of your own, not {norm!r}.")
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
        return cls(norm, value, targeted, quantize)

    def __str__(self) -> str:
        return f"{type(self.norm).__name__} {self.norm.budget_text(self.eps)}"

    def scaled(self, factor: float) -> "Threat":
        return replace(self, eps=self.eps * factor)

    def diameter(self, images: Tensor) -> float:
        """The budget that allows any image of this shape."""
        return float(self.norm.size(torch.ones(1, *images.shape[1:])))

    def project(self, candidates: Tensor, images: Tensor, budgets: Tensor | None = None) -> Tensor:
        """Brings candidates inside [0, 1] and the budget, or each inside its own of `budgets`."""
        if budgets is None or self.norm.takes_budgets:
            return self.norm.project(candidates, images, self.eps if budgets is None else per_image(budgets))
        each = zip(candidates.split(1), images.split(1), budgets.tolist(), strict=True)
        return torch.cat([self.norm.project(*one) for one in each])

    def step(self, gradient: Tensor) -> Tensor:
        """A full step of an attack, before it is projected."""
        return self.norm.step(gradient, self.eps)

    def rounded(self, inside: Tensor, images: Tensor, budgets: Tensor | None = None) -> Tensor:
        """Candidates that are inside the budget, in 8 bits if the threat asks for that, and still inside it.

        Each change is rounded at the largest scale that fits.
        """
        if not self.quantize:
            return inside
        most = (self.eps if budgets is None else budgets) * (1 + 1e-5) + 1e-7

        def at(scale: Tensor) -> Tensor:
            return (images.lerp(inside, per_image(scale)) * _LEVELS).round_().clamp_(0, _LEVELS) / _LEVELS

        low = images.new_zeros(len(images))
        for halving in range(_BISECTIONS):
            tried = low + 0.5**halving
            low = torch.where(self.norm.size(at(tried) - images) <= most, tried, low).clamp_max(1)
        return at(low)

    def steepest(self, gradient: Tensor) -> Tensor:
        """The change of size 1 that gains most along `gradient`."""
        return self.norm.steepest(gradient)

    def random_start(self, images: Tensor) -> Tensor:
        return self.project(images + self.norm.sample(images, self.eps), images)

    def enforce(self, candidates: Tensor, images: Tensor) -> Tensor:
        """`project` and `rounded`, checked by the norm's own measure, so that no report states a broken budget."""
        inside = self.rounded(self.project(torch.where(candidates.isnan(), images, candidates), images), images)
        size, rounding = self.norm.size(inside - images).max(), 1e-6 * self.diameter(images)
        if not (size <= 1.0001 * self.eps + rounding) & (inside.min() >= 0) & (inside.max() <= 1):
            raise InputError(f"{type(self.norm).__name__}.project left [0, 1] or {self}: a change has size {size:g}.")
        return inside
