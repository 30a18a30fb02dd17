"""Loops that reuse a weight."""

from dataclasses import dataclass

from torch import Tensor, nn

from neurobust.inspection.calls import Call
from neurobust.inspection.rewiring import Rewiring
from neurobust.inspection.rules.base import Rule


@dataclass(frozen=True)
class Loop(Rule):
    """The gradient passes the last `turns` of each loop whole, and each earlier one with only this `share`."""

    kind = "loop"
    seen = "One weight is applied again and again, and each turn of such a loop can multiply the gradient's noise."
    advice = "Attack it with the gradient through the loop's last turns alone."
    turns: int = 1
    share: float = 0.0

    def __str__(self) -> str:
        last = "turn" if self.turns == 1 else f"{self.turns} turns"
        return (
            f"each loop's gradient scaled by {self.share:g} a turn" if self.share else f"each loop's last {last} alone"
        )

    @staticmethod
    def weight_of(call: Call) -> int | None:
        """The id of a layer's weight."""
        weights = (each if each._base is None else each._base for each in call.tensors if each.ndim > 1)
        return next((id(each) for each in weights if isinstance(each, nn.Parameter)), None) if call.is_layer else None

    def takes(self, call: Call, run: Rewiring) -> bool:
        """It hooks the state itself, so that paths around the layer are cut too, and leaves the call alone."""
        if (weight := self.weight_of(call)) in run.trace.loops:
            following = run.trace.loops[weight]
            left, state = following[run.uses[weight] % len(following)], call.tensors[0]
            run.uses[weight] += 1
            if left >= self.turns - 1 and state.grad_fn is not None:
                state.grad_fn.register_prehook(self._scaled)
        return False

    def _scaled(self, gradients: tuple[Tensor | None, ...]) -> tuple[Tensor | None, ...]:
        return tuple(each * self.share if self.share and each is not None else None for each in gradients)
