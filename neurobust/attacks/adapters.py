"""Other libraries' attacks, run under this evaluator's rules."""

import inspect
import math
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn

from neurobust.attacks.base import Attack, Claimed
from neurobust.attacks.target import Target
from neurobust.attacks.threat import Threat
from neurobust.errors import InputError
from neurobust.settings import at_least, one_of


class _Expected(nn.Module):
    """The log of the mean softmax, whose entry for the true class follows the model's expected accuracy.

    Averaging logits instead would attack an ensemble, not the model given.
    """

    def __init__(self, target: Target, draws: int, device: torch.device) -> None:
        super().__init__()
        self.target, self.draws = target, target.draws(draws)
        self.anchor = nn.Parameter(torch.zeros((), device=device), requires_grad=False)  # shows libraries the device

    def forward(self, images: Tensor) -> Tensor:
        stacked = images.repeat(self.draws, 1, 1, 1)
        logits = torch.cat([self.target(part) for part in stacked.split(self.target.batch_size)])
        if images.requires_grad and not logits.requires_grad:  # the libraries stop where no gradient flows
            logits = logits + 0 * stacked.flatten(1)[:, :1]
        if self.draws == 1:
            return logits.contiguous()
        return logits.log_softmax(1).unflatten(0, (self.draws, -1)).logsumexp(0) - math.log(self.draws)


@dataclass(frozen=True)
class AutoAttack(Attack):
    """AutoAttack (Croce and Hein), through pyautoattack. Its own figure is reported beside the re-scored one.

    Below 3 classes it runs without the DLR loss, and below 4 without the targeted one; neither exists there.

    Args:
        version: standard is APGD-CE, APGD-T, FAB-T and Square; rand is APGD-CE and APGD-DLR with EoT.
        draws: EoT draws on a random model: rand averages their gradients, and standard sees their mean softmax.
    """

    version: Literal["standard", "rand"] = "standard"
    draws: int = 20

    def __post_init__(self) -> None:
        one_of(("standard", "rand"), version=self.version)
        at_least(1, draws=self.draws)

    def perturb(self, target: Target, images: Tensor, labels: Tensor, threat: Threat) -> Claimed:
        import pyautoattack

        rand, classes = self.version == "rand", target.num_classes
        attack = pyautoattack.AutoAttack(
            _Expected(target, 1 if rand else self.draws, images.device),
            norm=threat.norm.capitalize(),
            eps=threat.eps,
            version=self.version,
            device=images.device,
            seed=int(torch.randint(2**31, ())),
        )
        attack.apgd.eot_iter = target.draws(self.draws) if rand else 1
        attack.apgd_targeted.n_target_classes = attack.fab.n_target_classes = min(9, classes - 1)
        fewest_classes = {"apgd-dlr": 3, "apgd-t": 4}
        attack.attacks_to_run = [name for name in attack.attacks_to_run if classes >= fewest_classes.get(name, 2)]
        found, predicted = attack.run_standard_evaluation(images, labels, batch_size=len(images))
        return Claimed(found, predicted == labels)


@dataclass(frozen=True)
class TorchAttack(Attack):
    """Any attack of the torchattacks library, which is an extra. It is given the budget if it takes an `eps`.

    Args:
        name: Its class, such as MIFGSM.
        arguments: Further arguments for that class.
        draws: Draws of a random model whose mean softmax it sees.
    """

    name: str
    arguments: dict[str, Any] = field(default_factory=dict, hash=False)
    draws: int = 5

    def __post_init__(self) -> None:
        at_least(1, draws=self.draws)
        try:
            inspect.signature(self._class()).bind(None, **self.arguments)
        except TypeError as error:
            raise InputError(f"torchattacks.{self.name} cannot take {self.arguments}: {error}.") from error

    def _class(self) -> Any:
        try:
            import torchattacks
        except ImportError as error:
            raise InputError(
                f"TorchAttack needs torchattacks ({error}). From neurobust's folder: pip install '.[torchattacks]'"
            ) from error
        if self.name not in torchattacks.__all__:
            raise InputError(f"torchattacks has no {self.name}. It has: {', '.join(torchattacks.__all__)}.")
        return getattr(torchattacks, self.name)

    def perturb(self, target: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        cls = self._class()
        budget = {"eps": threat.eps, "norm": threat.norm.capitalize()}
        taken = {name: value for name, value in budget.items() if name in inspect.signature(cls).parameters}
        return cls(_Expected(target, self.draws, images.device), **{**taken, **self.arguments})(images, labels)
