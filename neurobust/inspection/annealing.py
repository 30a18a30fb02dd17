"""The annealed backward pass: units that are off, and losers in a pool, keep a slope that fades during an attack."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from neurobust.inspection.calls import Call
from neurobust.inspection.effects import Effects
from neurobust.inspection.rewiring import Rewiring
from neurobust.inspection.rules import Rule

_ACTIVATIONS = {"relu", "leaky_relu", "relu6", "hardtanh", "elu", "selu", "celu", "gelu", "silu", "mish", "hardswish"}
_CURVES = {"sigmoid", "tanh", "sin", "cos", "abs", "hardsigmoid", "softplus", "clamp", "clip"}


class Annealing(Rule):
    """A ReLU has the slope sigmoid(x / t), another activation its mean slope around x, and max-pooling a softmax.

    Attributes:
        start: The factor on each calibrated temperature at the start of an attack.
        heat: The share of that which holds now. An attack lowers it from 1 to 0.
    """

    calls = {*_ACTIVATIONS, *_CURVES, "max_pool2d"}  # noqa: RUF012

    def __init__(self, start: float) -> None:
        self.start, self.heat = start, 0.0
        self._own, self._of_rules = Effects(), Effects()

    def calibrate(self, function: Callable[[Tensor], Any], first: Tensor, second: Tensor) -> None:
        """Each channel starts at the root mean square difference between its inputs on two batches."""
        seen: list[tuple[list[Tensor], list[Tensor]]] = []
        for batch in (first, second):
            seen.append(([], []))
            self._own.seen, self._of_rules.seen = seen[-1]
            function(batch)
        for effects, earlier, later in zip((self._own, self._of_rules), *seen, strict=True):
            effects.compare(earlier, later)

    def begin(self, run: Rewiring) -> None:
        run.heat, run.effects = 0.15 + 0.85 * self.heat, self._of_rules  # other rules cool too, but keep some slope
        for effects in (self._own, self._of_rules):
            effects.begin_pass()

    def takes(self, call: Call, run: Rewiring) -> bool:
        hot = self.heat > 0 or self._own.seen is not None
        return (
            hot
            and call.name in self.calls
            and len(call.tensors) == 1
            and run.follows(call.input)
            and call.input.is_floating_point()
        )

    def instead(self, call: Call) -> Tensor | None:
        return self._annealed(call) if call.input.requires_grad and torch.is_grad_enabled() else None

    def proxy(self, call: Call, run: Rewiring) -> Tensor:
        return self._annealed(call)

    def _annealed(self, call: Call) -> Tensor:
        if (effect := self._own.on(call.input)) is None:
            return call.run()
        soft = _SoftPool if call.name == "max_pool2d" else _SoftSlope
        return soft.apply(call.input, call, self.start * self.heat * effect)


class _SoftSlope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: Call, temperature: Tensor) -> Tensor:
        if call.name == "relu":
            ctx.save_for_backward((x / temperature).sigmoid_())
        else:
            width = 2 * temperature + 1e-4
            above, below = call.mapped(lambda each: each + width).run(), call.mapped(lambda each: each - width).run()
            ctx.save_for_backward((above - below) / (2 * width))
        if (result := call.run()) is x:
            ctx.mark_dirty(x)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * ctx.saved_tensors[0], None, None


def _pair(value: Any) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[-1])


class _SoftPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, call: Call, temperature: Tensor) -> Tensor:
        result, size = call.run(), _pair(call.argument(1, "kernel_size"))
        stride = _pair(call.argument(2, "stride") or size)
        padding, dilation = _pair(call.argument(3, "padding", 0)), _pair(call.argument(4, "dilation", 1))
        ends = [(result.shape[i - 2] - 1) * stride[i] + 1 for i in (0, 1)]
        after = [max(ends[i] + (size[i] - 1) * dilation[i] - padding[i] - x.shape[i - 2], 0) for i in (0, 1)]
        padded = (
            F.pad(x, (padding[1], after[1], padding[0], after[0]), value=-math.inf) if any((*padding, *after)) else x
        )
        taps = [[slice(k * dilation[i], k * dilation[i] + ends[i], stride[i]) for k in range(size[i])] for i in (0, 1)]
        ctx.taps, ctx.shape = [(..., *tap) for tap in itertools.product(*taps)], padded.shape
        ctx.inside = (..., *(slice(padding[i], padding[i] + x.shape[i - 2]) for i in (0, 1)))
        weights = torch.stack([padded[tap] for tap in ctx.taps]).sub_(result).div_(temperature).clamp_min_(-30).exp_()
        ctx.save_for_backward(weights)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (weights,), total = ctx.saved_tensors, gradient.new_zeros(ctx.shape)
        gradient = gradient / weights.sum(0)
        for tap, weight in zip(ctx.taps, weights, strict=True):
            total[tap].addcmul_(weight, gradient)
        return total[ctx.inside], None, None
