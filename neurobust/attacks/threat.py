"""The threat model: how far an attacker may move an image."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from neurobust.errors import InputError

_USUAL_EPS = {"linf": 8 / 255, "l2": 0.5}


def per_image(values: Tensor) -> Tensor:
    """Shapes one value an image to broadcast against NCHW."""
    return values.view(-1, 1, 1, 1)


def _length(x: Tensor) -> Tensor:
    return per_image(x.flatten(1).norm(dim=1))


@dataclass(frozen=True)
class Threat:
    """Every image in [0, 1] within `eps` of the clean one."""

    norm: str
    eps: float

    @classmethod
    def parse(cls, norm: str, eps: float | str | None) -> "Threat":
        """Takes the settings as people write them: `Linf`, `8/255`, or no `eps` for the usual CIFAR budget."""
        norm = str(norm).lower()
        if norm not in _USUAL_EPS:
            raise InputError(f"norm must be linf or l2, not {norm!r}.")
        try:
            text = str(_USUAL_EPS[norm] if eps is None else float(eps) if not isinstance(eps, str) else eps)
            above, slash, below = text.partition("/")
            value = float(above) / float(below) if slash else float(above)
        except (ValueError, TypeError, ZeroDivisionError):
            raise InputError(f"eps must be a number or a fraction such as 8/255, not {eps!r}.") from None
        if not 0 <= value < math.inf:
            raise InputError(f"eps must be a finite number, 0 or more, not {eps}.")
        if norm == "linf" and value > 1:
            raise InputError(f"eps is {value:g}, but pixels run from 0 to 1. Did you mean {value:g}/255?")
        return cls(norm, value)

    def __str__(self) -> str:
        levels = round(self.eps * 255)
        in_levels = self.norm == "linf" and math.isclose(levels, self.eps * 255) and round(self.eps, 4) != self.eps
        return f"{self.norm.capitalize()} {f'{levels}/255' if in_levels else f'{self.eps:g}'}"

    def scaled(self, factor: float) -> "Threat":
        return Threat(self.norm, self.eps * factor)

    def project(self, candidates: Tensor, images: Tensor) -> Tensor:
        """Brings candidates inside the budget and [0, 1]."""
        if self.norm == "linf":
            return candidates.clamp(images - self.eps, images + self.eps).clamp_(0, 1)
        # Clipping first spends none of the budget outside the box, and shrinking cannot leave it again.
        change = candidates.clamp(0, 1) - images
        return (images + change * (self.eps / _length(change).clamp_min(1e-30)).clamp_max(1)).clamp_(0, 1)

    def steepest(self, gradient: Tensor) -> Tensor:
        """The change of size 1 that gains most along `gradient`."""
        if self.norm == "linf":
            return gradient.sign()
        gradient = gradient / per_image(gradient.flatten(1).abs().amax(1)).clamp_min(1e-37)  # its square may underflow
        return gradient / _length(gradient).clamp_min(1e-30)

    def random_start(self, images: Tensor) -> Tensor:
        if self.norm == "linf":
            return self.project(images + self.eps * (2 * torch.rand_like(images) - 1), images)
        radius = self.eps * torch.rand_like(images[:, :1, :1, :1])
        return self.project(images + radius * self.steepest(torch.randn_like(images)), images)
