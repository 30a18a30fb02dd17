"""Saturated softmax, sigmoid and tanh."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from neurobust.inspection.calls import Call
from neurobust.inspection.rewiring import Rewiring
from neurobust.inspection.rules.base import Rule, axis_of


@dataclass(frozen=True)
class Saturation(Rule):
    """The same function at a temperature of `softness` times its input's spread. At 0, its output is a constant."""

    kind = "saturation"
    calls: ClassVar = {"softmax", "softmin", "gumbel_softmax", "sigmoid", "special_expit", "tanh", "hardtanh", "erf"}
    telling: ClassVar = {"gumbel_softmax"}
    seen = "`{call}` is saturated, so its gradient is next to zero almost everywhere and huge in between."
    advice = "Attack it with a higher temperature in the backward pass."
    softness: float = 1.0

    def __str__(self) -> str:
        return f"saturation softened ({self.softness:.2g})" if self.softness else "saturated functions held constant"

    @classmethod
    def recognises(cls, call: Call) -> bool:
        x = call.input.detach().float()
        if call.name == "gumbel_softmax":
            return call.argument(1, "tau", 1) < 0.3 or call.argument(2, "hard", False)
        if "soft" in call.name:
            return x.shape[dim := axis_of(call, 1)] > 1 and bool(x.softmax(dim).amax(dim).mean() > 0.95)
        return bool((x.abs() > 6).float().mean() > 0.6)

    def proxy(self, call: Call, run: Rewiring) -> Tensor:
        x, gumbel = call.input, call.name == "gumbel_softmax"
        dim = axis_of(call, 4 if gumbel else 1) if "soft" in call.name else None
        if not self.softness:
            return 0 * x if gumbel or self.recognises(call) else call.run()
        cooled = x / (self.softness * run.width(x, dim)).clamp_min(1)
        return cooled.softmax(dim) if gumbel else call.mapped(lambda each: cooled if each is x else each).run()
