"""The attacks of torchattacks, under this evaluator's rules."""

import inspect
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from neurobust.attacks.base import Access, Attack
from neurobust.attacks.mean_softmax import MeanSoftmax
from neurobust.errors import InputError
from neurobust.inspection.target import Target
from neurobust.runtime.settings import at_least
from neurobust.threats import L1, L2, Linf, Threat, aimed_at

# The norms of the attacks that have no `norm` argument, other than Linf. None is no attack at all.
_NORMS = {
    **dict.fromkeys(("PGDL2", "PGDRSL2", "CW", "DeepFool"), "l2"),
    **dict.fromkeys(("EADL1", "EADEN"), "l1"),
    **dict.fromkeys(("OnePixel", "Pixle", "SparseFool", "JSMA"), "l0"),
    **dict.fromkeys(("GN", "VANILA")),
}
_ACCESS: dict[str, Access] = {
    **dict.fromkeys(("Square", "SPSA", "OnePixel", "Pixle"), "black-box"),
    **dict.fromkeys(("GN", "VANILA"), "noise"),
}


@dataclass(frozen=True)
class TorchAttack(Attack):
    """Any attack of the torchattacks library, which is an extra. It must be one for the budget's norm.

    It is given the budget, a step in the proportion of its own defaults, the number of classes and a seed.

    Args:
        name: Its class, such as MIFGSM.
        arguments: Further arguments for that class.
        draws: Draws of a random model whose mean softmax it sees.
    """

    norms = (Linf, L2, L1)
    takes_targets = True
    name: str
    arguments: dict[str, Any] = field(default_factory=dict, hash=False)
    draws: int = 5

    def __post_init__(self) -> None:
        at_least(1, draws=self.draws)
        try:
            inspect.signature(self._class()).bind(None, **self.arguments)
        except TypeError as error:
            raise InputError(f"torchattacks.{self.name} cannot take {self.arguments}: {error}.") from error

    @property
    def access(self) -> Access:  # type: ignore[override]
        return _ACCESS.get(self.name, "white-box")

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

    def check(self, threat: Threat) -> None:
        super().check(threat)
        parameters = inspect.signature(self._class()).parameters
        own = self.arguments.get("norm", threat.norm.name) if "norm" in parameters else _NORMS.get(self.name, "linf")
        if own is not None and own.lower() != threat.norm.name:
            raise InputError(f"torchattacks.{self.name} attacks in {own.capitalize()}, and the budget is {threat}.")

    def perturb(self, target: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        cls = self._class()
        defaults = {name: each.default for name, each in inspect.signature(cls).parameters.items()}
        eps, usual = self.arguments.get("eps", threat.eps), defaults.get("eps", defaults.get("max_epsilon"))
        wanted = {
            "eps": eps,
            "max_epsilon": eps,
            "norm": threat.norm.name.capitalize(),
            "n_classes": target.num_classes,
            "seed": int(torch.randint(2**31, ())),
        }
        if usual and isinstance(defaults.get("alpha"), float) and self.name != "FAB":  # whose alpha is no step
            wanted["alpha"] = defaults["alpha"] / usual * eps
        taken = {name: value for name, value in wanted.items() if name in defaults}
        attack = cls(MeanSoftmax(target, self.draws, images.device), **taken | self.arguments)
        if not threat.targeted:
            return attack(images, labels)
        if "targeted" not in attack.supported_mode:
            raise InputError(f"torchattacks.{self.name} cannot aim at given targets.")
        attack.set_mode_targeted_by_label(quiet=True)
        return attack(images, aimed_at(labels))
