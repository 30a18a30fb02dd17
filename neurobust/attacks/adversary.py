"""The attack inside adversarial training."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from neurobust.attacks import losses
from neurobust.attacks.race import best_gradient
from neurobust.errors import InputError
from neurobust.inspection.frozen import frozen_eval
from neurobust.inspection.repairs import Repair
from neurobust.inspection.target import Target
from neurobust.runtime.seeds import seeded
from neurobust.runtime.settings import at_least
from neurobust.threats import Norm, Threat


@dataclass(frozen=True)
class Adversary:
    """PGD as Madry et al. train with it: a random start, constant steps, and the last point.

    It follows the best gradient that a race of repairs finds. For an ordinary network, that is its own.

    Args:
        norm: linf, l2, l1, or a Norm of your own.
        eps: The budget, such as 8/255. The default is 8/255 (linf), 0.5 (l2) or 12 (l1).
        steps: Steps for each batch.
        step_size: Each step, as a share of eps.
    """

    norm: Norm | str = "linf"
    eps: float | str | None = None
    steps: int = 10
    step_size: float = 0.25

    def __post_init__(self) -> None:
        Threat.parse(self.norm, self.eps)
        at_least(1, steps=self.steps)
        if not self.step_size > 0:
            raise InputError(f"step_size must be above 0, not {self.step_size}.")

    def __call__(self, network: nn.Module, images: Tensor, labels: Tensor) -> Tensor:
        """Attacks the network in eval mode, under the caller's autocast and with the global generator."""
        threat, clean = Threat.parse(self.norm, self.eps), images.float()
        x = threat.random_start(clean)
        with torch.enable_grad(), frozen_eval(network, clean[:2]) as (frozen, state):
            guide = vars(self).setdefault("_studied", _Studied()).guide_for(network, frozen, clean, labels, threat)
            for weight in state.weights if not guide.trace.backward_passes else ():
                weight.requires_grad_(False)
            for _ in range(self.steps):
                gradient = guide.gradient(x, losses.untargeted(labels))[1]
                x = threat.project(x + self.step_size * threat.step(gradient.nan_to_num(0)), clean)
        torch.clear_autocast_cache()  # or the training step would reuse weights that were cast without a gradient
        return x.to(images.dtype)


@dataclass
class _Studied:
    """The latest network under attack, and its best gradient."""

    network: nn.Module | None = None
    target: Target | None = None
    repair: Repair = field(default_factory=Repair)
    batches: int = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return _Studied, ()

    def guide_for(
        self, network: nn.Module, frozen: nn.Module, images: Tensor, labels: Tensor, threat: Threat
    ) -> Target:
        """It is sought again after 1, 4, 16, 64 batches and so on, since training changes which gradient is best.

        `frozen` is the network, or a new float32 copy of it if its weights are in half precision.
        """
        self.network, self.batches = network, self.batches + 1 if network is self.network else 1
        due = math.log(self.batches, 4) % 1 == 0
        with seeded(self.batches, images.device):
            if due or self.target is None or self.target.model is not frozen:
                self.target = Target.of(frozen, images, len(images), labels.cpu(), lasting=True)
            if due:
                self.repair = best_gradient(self.target, images, labels, threat)
        return self.repair.applied(replace(self.target, batch_size=len(images)))
