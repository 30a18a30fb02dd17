"""PGD with the annealed backward pass."""

from dataclasses import dataclass

from torch import Tensor

from neurobust.attacks.pgd import PGD
from neurobust.inspection.repairs import Repair
from neurobust.inspection.target import Target
from neurobust.runtime.settings import at_least
from neurobust.threats import Threat


@dataclass(frozen=True)
class AnnealedPGD(PGD):
    """PGD in which units that are off, and losers in a max-pool, have a slope that fades to nothing over the steps.

    The forward pass is exact. It gets further than PGD at large budgets, where that sticks at dead ReLUs.

    Args:
        heat: Multiplies the starting temperatures, which follow from the effect of random changes within the budget.
    """

    heat: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(1e-6, heat=self.heat)

    def perturb(self, target: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        return super().perturb(Repair(annealed=True).guide(target, images, threat, self.heat), images, labels, threat)
