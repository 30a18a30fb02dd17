"""A graph that ends in `detach`, `no_grad` or NumPy."""

from dataclasses import dataclass
from typing import ClassVar

from neurobust.inspection.calls import EXPORTS, Call
from neurobust.inspection.rewiring import Rewiring
from neurobust.inspection.rules.base import Rule


@dataclass(frozen=True)
class Cut(Rule):
    """The gradient goes on past `detach` and `no_grad`, and past NumPy by a fitted linear map."""

    kind = "detached"
    telling: ClassVar = EXPORTS
    calls: ClassVar = {"detach", ".data", *EXPORTS}
    seen = "The graph ends at `{call}`, so the gradient is missing or leaves out part of the model."
    advice = "Attack it with that part as the identity in the backward pass (BPDA)."
    window: int = 1

    def __str__(self) -> str:
        return "the graph rejoined" + " by a fitted filter" * (self.window > 1)

    def begin(self, run: Rewiring) -> None:
        run.window = self.window

    @classmethod
    def recognises(cls, call: Call) -> bool:
        return call.input.is_floating_point() or call.name in EXPORTS

    def takes(self, call: Call, run: Rewiring) -> bool:
        return False
