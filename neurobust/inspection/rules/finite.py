"""Slopes that are NaN or infinite."""

from dataclasses import dataclass
from typing import Any, ClassVar

from neurobust.inspection.calls import Call
from neurobust.inspection.rewiring import Rewiring
from neurobust.inspection.rules.base import Rule


@dataclass(frozen=True)
class Finite(Rule):
    """Where the slope of a root, a logarithm or a quotient is not finite, it is 0."""

    kind = "not finite"
    calls: ClassVar = {"sqrt", "rsqrt", "pow", "log", "log2", "acos", "asin", "atan2", "std", "truediv", "div", "cdist"}
    seen = "`{call}` is taken at 0, where its slope is not finite, and one NaN spoils the whole gradient."
    advice = "Add a small number to its argument."

    def __str__(self) -> str:
        return "slopes that are not finite left out"

    @classmethod
    def recognises(cls, call: Call) -> bool:
        rooted = call.name != "pow" or (isinstance(power := call.argument(1, "exponent"), float) and power < 1)
        return rooted and "div" not in call.name and call.name != "cdist" and bool((call.tensors[0] == 0).any())

    def proxy(self, call: Call, run: Rewiring) -> Any:
        for tensor in call.tensors:
            if tensor.requires_grad:
                tensor.register_hook(lambda gradient: None if gradient is None else gradient.nan_to_num(0, 0, 0))
