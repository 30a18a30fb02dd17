"""The basic iterative method, and FGSM, which is its first step."""

from dataclasses import dataclass

from torch import Tensor

from neurobust.attacks.ascent import ascend
from neurobust.attacks.base import Attack
from neurobust.attacks.losses import untargeted
from neurobust.attacks.pgd import PGD
from neurobust.inspection.target import Target
from neurobust.runtime.settings import at_least
from neurobust.threats import Norm, Threat


@dataclass(frozen=True)
class BIM(Attack):
    """The basic iterative method (Kurakin et al.): constant steps from the clean image.

    Args:
        steps: Number of steps.
        step_size: Each step, as a share of eps. The default is 2.5 / steps.
        draws: Draws of a random model that each gradient is averaged over.
    """

    norms = (Norm,)
    takes_targets = True
    steps: int = 10
    step_size: float | None = None
    draws: int = 5

    def __post_init__(self) -> None:
        PGD(self.steps, self.draws, step_size=self.step_size)  # checks them

    def perturb(self, target: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        sizes = [self.step_size or 2.5 / self.steps] * self.steps
        return ascend(target, images, labels, threat, untargeted(labels), images, sizes, self.draws)[0]


@dataclass(frozen=True)
class FGSM(Attack):
    """One step of the whole budget (Goodfellow et al.).

    Args:
        draws: Draws of a random model that the gradient is averaged over.
    """

    norms = (Norm,)
    takes_targets = True
    draws: int = 5

    def __post_init__(self) -> None:
        at_least(1, draws=self.draws)

    def perturb(self, target: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        return BIM(steps=1, step_size=1.0, draws=self.draws).perturb(target, images, labels, threat)
