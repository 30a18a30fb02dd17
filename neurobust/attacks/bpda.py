"""Backward pass differentiable approximation."""

from dataclasses import dataclass, field

from torch import Tensor

from neurobust.attacks.base import Attack
from neurobust.attacks.pgd import PGD
from neurobust.inspection.straight_through import straight_through
from neurobust.inspection.target import Target
from neurobust.threats import Norm, Threat


@dataclass(frozen=True)
class BPDA(Attack):
    """PGD that treats all preprocessing as the identity on the way back (Athalye et al.).

    The gradient is taken at the last submodule that receives a tensor shaped like the images.

    Args:
        pgd: The attack that uses this gradient.
    """

    norms = (Norm,)
    takes_targets = True
    pgd: PGD = field(default_factory=PGD)

    def perturb(self, target: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        return self.pgd.perturb(straight_through(target), images, labels, threat)
