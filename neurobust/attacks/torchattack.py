"""The attacks of torchattacks, under this evaluator's rules."""

import inspect
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from neurobust.attacks.base import Attack
from neurobust.attacks.mean_softmax import MeanSoftmax
from neurobust.errors import InputError
from neurobust.inspection.target import Target
from neurobust.runtime.settings import at_least
from neurobust.threats import Threat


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
        budget = {"eps": threat.eps, "norm": threat.norm.name.capitalize()}
        taken = {name: value for name, value in budget.items() if name in inspect.signature(cls).parameters}
        return cls(MeanSoftmax(target, self.draws, images.device), **{**taken, **self.arguments})(images, labels)
