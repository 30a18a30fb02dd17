"""Thresholds, signs and rounding."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from neurobust.inspection.calls import Call
from neurobust.inspection.rewiring import Rewiring
from neurobust.inspection.rules.base import Rule

_ABOVE, _BELOW = {"gt", "ge", "greater", "greater_equal"}, {"lt", "le", "less", "less_equal"}
_TO_WHOLE = {"round", "floor", "ceil", "trunc", "fix", "long", "int", "short", "byte", "char"}
ROUNDING = {*_TO_WHOLE, "to", "type", "div", "floor_divide", "floordiv", "bucketize", "bernoulli"}


@dataclass(frozen=True)
class HardStep(Rule):
    """Rounding is the identity. A comparison is a sigmoid, `softness` times as wide as its input's spread."""

    kind = "hard step"
    telling: ClassVar = {*_TO_WHOLE, "sign", "sgn", "heaviside", "floor_divide", "floordiv", "bucketize", "bernoulli"}
    calls: ClassVar = {
        *(*telling, *_ABOVE, *_BELOW, "to", "type", "div", "where", "masked_fill", "threshold"),
        *("and", "or", "invert", "logical_and", "logical_or", "logical_not", "bool"),
    }
    seen = "`{call}` is a hard step: its output jumps, and its gradient is zero or missing."
    advice = "Attack it with a smooth step in the backward pass (BPDA)."
    softness: float = 0.3

    def __str__(self) -> str:
        return f"hard steps softened ({self.softness:.2g})" if self.softness else "rounding as the identity"

    @classmethod
    def recognises(cls, call: Call) -> bool:
        if call.name in ("to", "type"):
            whole = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
            return call.input.is_floating_point() and any(
                each in whole for each in (*call.args[1:], *call.kwargs.values()) if isinstance(each, torch.dtype)
            )
        if call.name == "div":
            return call.kwargs.get("rounding_mode") is not None
        return call.name in (*cls.telling, *_ABOVE, *_BELOW, "threshold") and call.tensors[0].is_floating_point()

    def proxy(self, call: Call, run: Rewiring) -> Tensor | None:
        name, x, other = call.name, call.input, call.argument(1, "other")

        def step(lead: Tensor) -> Tensor:
            return (lead / (self.softness * run.width(lead))).sigmoid()

        if name in _TO_WHOLE or name in ("bool", "bernoulli") or (name in ("to", "type") and self.recognises(call)):
            return x.clone()
        if name.startswith("floor") or name == "div":
            return x / other
        if name == "bucketize":
            return x * (len(other) - 1) / (other[-1] - other[0]) if len(other) > 1 else x.clone()
        if not self.softness:
            return None
        if name in _ABOVE or name in _BELOW:
            return step(x - other if name in _ABOVE else other - x)
        if name in ("sign", "sgn", "heaviside"):
            return step(x) if name == "heaviside" else 2 * step(x) - 1
        if name == "threshold":
            return torch.lerp(torch.full_like(x, call.argument(2, "value")), x, step(x - call.argument(1, "threshold")))
        return self._on_masks(call) if name not in ("to", "type") else None

    @staticmethod
    def _on_masks(call: Call) -> Tensor | None:
        name, (first, *rest) = call.name.removeprefix("logical_"), [*call.args, *call.kwargs.values()]
        if name in ("where", "masked_fill") and len(rest) == 2:
            method = call.function is Tensor.where
            mask, yes, no = (
                (rest[0], rest[1], first)
                if name != "where"
                else (rest[0], first, rest[1])
                if method
                else (first, *rest)
            )
            blend = mask * yes + (1 - mask) * no if mask.is_floating_point() else None
            return blend if blend is None or blend.isfinite().all() else None
        if name in ("and", "or"):
            return first * rest[0] if name == "and" else first + rest[0] - first * rest[0]
        return 1 - first if name in ("invert", "not") else None
