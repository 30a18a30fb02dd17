"""Random noise, as the floor that any attack should beat."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from neurobust.attacks.base import Access, Attack
from neurobust.inspection.target import Target
from neurobust.runtime.settings import at_least
from neurobust.threats import Norm, Threat


@dataclass(frozen=True)
class GaussianNoise(Attack):
    """Adds one draw of Gaussian noise, which is cut to the budget like any candidate. Linf 1 leaves it whole.

    Args:
        deviation: Standard deviation of each pixel's noise, sigma. The default is about the size of the budget.
    """

    access: ClassVar[Access] = "noise"
    norms = (Norm,)
    takes_targets = True
    deviation: float | None = None

    def __post_init__(self) -> None:
        at_least(0, deviation=self.deviation or 0)

    def perturb(self, target: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        usual = threat.eps / threat.diameter(images)
        return images + (usual if self.deviation is None else self.deviation) * torch.randn_like(images)
