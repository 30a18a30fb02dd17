"""An optimisation inside the forward pass."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from neurobust.inspection.calls import Call
from neurobust.inspection.effects import spread
from neurobust.inspection.rewiring import Rewiring
from neurobust.inspection.rules.base import Rule


@dataclass(frozen=True)
class Iterates(Rule):
    """The mean of the classifier's gradients at the iterates of an inner optimisation (Croce et al., 2022)."""

    kind = "inner optimisation"
    telling: ClassVar = {"backward", "grad"}
    seen = "The model optimises inside its forward pass (`{call}`), and its gradient does not follow that search."
    advice = "Attack it with the classifier's gradient at the last iterate, or the mean over all of them."

    def __str__(self) -> str:
        return "the mean gradient over the inner iterates"

    def begin(self, run: Rewiring) -> None:
        run.stride = max(run.trace.backward_passes // 8, 1)


@dataclass(frozen=True)
class Unrolled(Rule):
    """The gradient through every step of an inner optimisation, with a floor under what its updates divide by."""

    calls: ClassVar = {"addcdiv", "sqrt", "sign", "sgn"}
    softness: float = 0.5

    def __str__(self) -> str:
        return "the inner optimisation unrolled"

    def begin(self, run: Rewiring) -> None:
        run.stride, run.unrolls = 1, True

    def proxy(self, call: Call, run: Rewiring) -> Tensor:
        x, share = call.tensors[-1], self.softness * run.heat
        if call.name == "sqrt":
            return (x + share**2 * x.detach().mean() + 1e-30).sqrt()
        if call.name == "addcdiv":
            return (
                call.input + call.kwargs.get("value", 1) * call.args[1] / (x.square() + (share * spread(x)) ** 2).sqrt()
            )
        return (x / (2 * share * spread(x))).tanh()
