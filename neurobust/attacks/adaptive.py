"""PGD on a model's hints."""

from dataclasses import dataclass, field

from torch import Tensor

from neurobust.attacks.base import Attack
from neurobust.attacks.pgd import PGD
from neurobust.inspection.straight_through import straight_through
from neurobust.inspection.target import Target
from neurobust.threats import Norm, Threat


@dataclass(frozen=True)
class Adaptive(Attack):
    """PGD on one of the objectives that the model offers through `adaptive_objectives` or `other_gradients`.

    Args:
        objective: Its name.
        pgd: The attack on it.
    """

    norms = (Norm,)
    takes_targets = True
    objective: str
    pgd: PGD = field(default_factory=PGD)

    def perturb(self, target: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        return self.pgd.search(target.with_hint(self.objective), target, images, labels, threat)


@dataclass(frozen=True)
class AdaptiveBPDA(Adaptive):
    """`Adaptive`, with the objective's preprocessing as the identity on the way back."""

    def perturb(self, target: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        return self.pgd.search(straight_through(target.with_hint(self.objective)), target, images, labels, threat)
