"""The attack inside adversarial training."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from neurobust.attacks import losses
from neurobust.errors import InputError
from neurobust.inspection.frozen import frozen_eval
from neurobust.runtime.settings import at_least
from neurobust.threats import Norm, Threat


@dataclass(frozen=True)
class Adversary:
    """PGD as Madry et al. train with it: a random start, constant steps, and the last point.

    Args:
        norm: linf, l2, or a Norm of your own.
        eps: The budget, such as 8/255. The default is 8/255 (linf) or 0.5 (l2).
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
        with frozen_eval(network, images.device) as frozen, torch.enable_grad():
            for _ in range(self.steps):
                logits = frozen(x.requires_grad_().clone())  # a network may normalise in place
                (gradient,) = torch.autograd.grad(losses.log_odds(logits.float(), labels).sum(), x)
                step = self.step_size * threat.eps * threat.steepest(gradient.nan_to_num(0))
                x = threat.project(x.detach() + step, clean)
        return x.to(images.dtype)
