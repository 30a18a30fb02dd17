"""Random draws."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from neurobust.inspection.calls import Call
from neurobust.inspection.rules.base import Rule, axis_of


@dataclass(frozen=True)
class Quiet(Rule):
    """The gradient of a second pass, in which each random draw is its median."""

    kind = "randomness"
    seen = "The model is random (`{call}`), so each gradient is that of one draw only."
    advice = "Average the gradient over draws (EoT), and score on fresh draws."

    def __str__(self) -> str:
        return "the noise at its median"

    @staticmethod
    def median(call: Call) -> Tensor:
        name, x = call.name, call.input
        if "dropout" in name:
            return x
        if name == "gumbel_softmax":
            return F.softmax(x / call.argument(1, "tau", 1), axis_of(call, 4))
        if name == "bernoulli":
            chance = call.argument(1, "p", 0.5 if call.in_place else x)
            return (
                x.fill_(chance)
                if call.in_place and not isinstance(chance, Tensor)
                else x.copy_(chance)
                if call.in_place
                else x * 0 + chance
            )
        result, offset = call.run(), int(call.in_place)
        if name == "normal":
            middle = call.argument(offset, "mean", 0.0)
        elif name == "uniform":
            middle = (call.argument(1, "from", 0.0) + call.argument(2, "to", 1.0)) / 2
        else:
            middle = {"randn": 0.0, "rand": 0.5, "exponential": math.log(2)}.get(name.removesuffix("_like"))
        return result if middle is None else result.copy_(torch.as_tensor(middle))
