"""Rounding whose steps are wider than the budget can move its input."""

import math
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from neurobust.inspection.calls import Call
from neurobust.inspection.rewiring import Rewiring
from neurobust.inspection.rules.base import Rule


def staircase(x: Tensor, width: float) -> Tensor:
    """Rounding, with each jump widened to a sigmoid. Above a width of 1 it is nearly the identity."""
    middle = x.detach().floor() + 0.5
    return middle + ((x - middle) / (2 * width)).tanh() / (2 * math.tanh(1 / (4 * width)))


@dataclass(frozen=True)
class Staircase(Rule):
    """Rounding has its slope at its jumps, so that the search sees which values are about to make one."""

    calls: ClassVar = {"round", "floor", "ceil"}
    softness: float = 0.1

    def __str__(self) -> str:
        return f"rounding as a smooth staircase ({self.softness:.2g})"

    def proxy(self, call: Call, run: Rewiring) -> Tensor:
        scale = 10.0 ** call.kwargs.get("decimals", 0)
        return staircase(scale * call.input + 0.5 * (call.name != "round"), self.softness * run.heat) / scale
