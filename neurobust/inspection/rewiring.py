"""Runs a model with its own forward pass and another backward pass.

Each call computes what it always does. A rule may also give it a proxy: a differentiable expression of the same
shape, which takes over its gradient. A result that cannot carry a gradient, such as a mask, keeps its proxy on the
side, and calls that use it get proxies in turn, until the graph is joined again.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from neurobust.inspection.arrays import Tape
from neurobust.inspection.bridge import Twin, bridge
from neurobust.inspection.calls import (
    BACKWARD,
    DRAWS,
    EXPORTS,
    IMPORTS,
    ByTensor,
    Call,
    in_custom_function,
    in_transform,
    name_of,
    tensors_in,
)
from neurobust.inspection.effects import Effects, spread

if TYPE_CHECKING:
    from neurobust.inspection.rules import Rule
    from neurobust.inspection.trace import Trace

_CUTS = ("detach", ".data", ".data=")
_REACH = 5  # times the effect of a random change within the budget


class _Rerouted(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, proxy: Tensor, in_place: bool) -> Tensor:
        ctx.form = proxy.dtype
        if in_place:
            ctx.mark_dirty(value)
        return value if in_place else value.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        return None, gradient.to(ctx.form), None


def rerouted(value: Tensor, proxy: Tensor, in_place: bool = False) -> Tensor:
    """The value, bit for bit, with the proxy's gradient."""
    return _Rerouted.apply(value if in_place else value.detach(), proxy.expand(value.shape), in_place)


class Rewiring(TorchFunctionMode):
    """One forward pass under some rules.

    A model that runs backward passes of its own is given no part of our graph: all its proxies stay on the side.

    Attributes:
        choices: For an index that a selection gave, the soft weights of what it chose among, and their axis.
        scores: If a list, it receives the differentiable output of each layer that is as wide as the classes.
        uses: How often each loop's weight has been used.
        heat: Multiplies the rules' temperatures.
        by_budget: Whether the next of those follows the `effects` of the budget on its input, and not its spread.
        opens: Whether custom autograd functions are differentiated as their forward passes read.
        window: Above 0, the gradient is carried past `detach` and `no_grad`, and past NumPy by a filter this wide.
        twin: A differentiable copy of one kind of step outside torch, to use where it fits.
        tape: If there is one, arrays that leave for NumPy are followed on it.
        stride: Above 0, the gradient is kept at one in so many steps of an inner optimisation.
        blend: The share of each proxy's own value in the forward pass. Above 0, the logits are no longer the model's.
        unrolls: Whether the model's own gradients get proxies too.
    """

    def __init__(self, rules: Sequence["Rule"], trace: "Trace", classes: int) -> None:
        super().__init__()
        self.trace, self.choices, self.uses = trace, ByTensor[tuple[Tensor, int]](), Counter[int]()
        self.scores: list[Tensor] | None = None
        self._rules, self._classes, self._aside = rules, classes, trace.backward_passes > 0
        self._proxies, self._tried, self._anchors = ByTensor[Tensor](), ByTensor[bool](), list[Tensor]()
        self._passes_left, self._variables, self._gradients = trace.backward_passes, list[Tensor](), list[Tensor]()
        self.heat, self.window, self.stride, self.unrolls = 1.0, int(self._aside), 0, False
        self.blend = 0.0
        self.twin: Twin | None = None
        self.tape: Tape | None = None
        self.effects: Effects | None = None
        self.by_budget = self.opens = False
        for rule in rules:
            rule.begin(self)

    def enter(self, images: Tensor) -> Tensor:
        """What the model is to be called on."""
        self._images = images
        if self._aside:
            self._proxies[given := images.detach()] = images
            return given
        return images

    def leave(self, logits: Tensor) -> Tensor:
        """The model's output, with all the gradient that has reached it."""
        self._bridge([logits])
        return rerouted(logits, self._proxies[logits]) if logits in self._proxies else logits

    def follows(self, tensor: Tensor) -> bool:
        """Whether our gradient can reach this tensor."""
        return (tensor.requires_grad and not self._aside) or tensor in self._proxies

    def width(self, values: Tensor, dim: int | None = None) -> Tensor:
        """The unit of a rule's temperature at a call on these values.

        The budget can tell only the first: behind a step, random changes have next to no effect, and an attack has.
        """
        effect, self.by_budget = self.effects.on(values) if self.by_budget and self.effects else None, False
        return self.heat * (spread(values, dim) if effect is None else _REACH * effect.mean())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, name_of(func), args, kwargs or {})
        if torch.is_inference_mode_enabled():  # its tensors could not be given proxies
            with torch.inference_mode(False), torch.no_grad():
                return self._rewired(call)
        if torch._C._autograd._top_saved_tensors_default_hooks(
            False
        ):  # checkpointing would recompute without the rules
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                return self._rewired(call)
        return self._rewired(call)

    def _rewired(self, call: Call) -> Any:
        if call.name in BACKWARD:
            return self._inner_gradient(call)
        if self.tape and call.name in IMPORTS and call.args and isinstance(array := call.args[-1], np.ndarray):
            self._from_tape(result := call.run(), array)
            return result
        # Under a dispatch mode, `from_numpy` shows up as `lift_fresh`, from a level where devices cannot be crossed.
        if (
            in_transform()
            or (in_custom_function() and not self.opens)
            or call.name == "lift_fresh"
            or not (inputs := call.tensors)
        ):
            return call.run()
        self._bridge(inputs)
        rule = next((rule for rule in self._rules if rule.takes(call, self)), None)
        if rule is None and not (self._proxies or self.choices or self.window or call.is_layer or call.name in EXPORTS):
            return call.run()
        followed = [each for each in inputs if self.follows(each)]
        if call.name in EXPORTS:
            self._anchors[:0] = [self._lifted(each) for each in followed if self.window and each.ndim]
            result = call.mapped(Tensor.detach).run()
            if self.tape and followed and isinstance(result, np.ndarray) and result.size:
                with torch.enable_grad():
                    return self.tape.follow(result, self._lifted(followed[0]))
            return result
        cut = call.name in _CUTS or not torch.is_grad_enabled()
        chosen = [self.choices[each] for each in inputs if each in self.choices] if self.choices else []
        if not (followed or chosen) or (cut and not self.window) or self._passes_over(call):
            return call.run()
        if rule is not None and not self._aside and (result := rule.instead(call)) is not None:
            return result
        proxy = None
        if rule is not None or cut or any(each in self._proxies for each in followed):
            with torch.enable_grad(), self._same_draws(call):
                proxy = self._proxy(call, rule)
        return self._joined(call, call.run(), proxy, rule is not None, chosen)

    def _inner_gradient(self, call: Call) -> Any:
        """The model's own backward pass, on its own graph. If it is unrolled, the same is taken of the proxies."""
        self._passes_left -= 1
        result, losses = call.run(), list(tensors_in(call.args[0]))
        variables = list(tensors_in(call.args[1])) if call.name == "grad" else self._variables
        known = [each for each in variables if each in self._proxies]
        if self.unrolls and known and len(losses) == 1 and losses[0] in self._proxies:
            real = dict(zip(map(id, variables), result or [each.grad for each in variables], strict=True))
            with torch.enable_grad():
                loss, points = self._proxies[losses[0]].sum(), [self._proxies[each] for each in known]
                proxies = torch.autograd.grad(loss, points, create_graph=True, allow_unused=True)
            for variable, proxy in zip(known, proxies, strict=True):
                if proxy is not None and proxy.requires_grad and (gradient := real[id(variable)]) is not None:
                    self._proxies[gradient] = proxy
                    self._gradients.append(gradient)  # only its owner may refer to it, which would not keep it here
        return result

    def _passes_over(self, call: Call) -> bool:
        """Whether this is a layer in an early step of an inner optimisation, which no gradient of ours will need."""
        early = self._passes_left > 1 and not (self.stride and self._passes_left % self.stride == 0)
        return early and call.is_layer and any(each.requires_grad and self.follows(each) for each in call.tensors)

    def _same_draws(self, call: Call) -> Any:
        device = call.tensors[0].device
        devices = [] if device.type == "cpu" else [device]
        return torch.random.fork_rng(devices, device_type=device.type) if call.name in DRAWS else nullcontext()

    def _lifted(self, tensor: Tensor, whole_numbers: bool = True) -> Tensor:
        """A copy that the model cannot change, with our gradient and none of the model's."""
        if tensor in self._proxies and (whole_numbers or tensor.is_floating_point() or tensor.is_complex()):
            proxy = self._proxies[tensor]
            with torch.enable_grad():
                lifted = rerouted(self._blended(tensor.detach().to(proxy.dtype, copy=True), proxy), proxy)
        else:
            with torch.enable_grad():
                lifted = (tensor.detach() if self._aside else tensor).clone()
        if tensor in self.choices:
            self.choices[lifted] = self.choices[tensor]
        return lifted

    def _blended(self, value: Tensor, proxy: Tensor) -> Tensor:
        return value.detach().lerp(proxy.detach().to(value), self.blend) if self.blend else value

    def _proxy(self, call: Call, rule: "Rule | None") -> Any:
        if call.name in _CUTS or call.name in ("requires_grad", "deepcopy"):
            return self._lifted(call.tensors[-1])
        if call.name in ("clamp", "clip") and not call.input.is_floating_point():  # a level at its bound can still move
            return self._lifted(call.input)
        for whole_numbers in (True, False):  # as values, and failing that as indices
            lifted = call.mapped(lambda tensor: self._lifted(tensor, whole_numbers))  # noqa: B023
            try:
                if rule is not None and (proxy := rule.proxy(lifted, self)) is not None:
                    return proxy
                result = lifted.run()
                return lifted.input if call.in_place else result
            except (RuntimeError, IndexError, TypeError, ValueError):
                continue
        self._anchors[:0] = [self._lifted(each) for each in call.tensors[:1] if self.window and self.follows(each)]
        return None

    def _joined(self, call: Call, result: Any, proxy: Any, ruled: bool, chosen: list[Any]) -> Any:
        """The result, with each proxy attached to its part of it or kept on the side."""
        parts = list(tensors_in(call.input if call.in_place else result))
        proxies = list(tensors_in(proxy))
        for number, (part, stand_in) in enumerate(zip(parts, proxies, strict=False)):
            if stand_in in self.choices:
                self.choices[part] = self.choices[stand_in]
            if not stand_in.requires_grad or stand_in.shape != part.shape:
                continue
            joins = not self._aside and torch.is_grad_enabled() and (part.requires_grad or call.is_layer or ruled)
            if joins and part.is_floating_point() and (call.in_place or len(parts) == 1 or isinstance(result, tuple)):
                self._proxies.discard(id(part))
                parts[number] = rerouted(
                    part if call.in_place else self._blended(part, stand_in), stand_in, call.in_place
                )
            else:
                self._proxies[part] = stand_in
        if (
            chosen
            and len(parts) == 1
            and not parts[0].is_floating_point()
            and parts[0].numel() == call.tensors[0].numel()
        ):
            self.choices[parts[0]] = chosen[0]  # the same indices in another shape
        if (
            call.is_layer
            and parts
            and parts[0].shape[1:].numel() == self._classes
            and self.follows(parts[0])
            and self.scores is not None
        ):
            self.scores.append(self._lifted(parts[0]).flatten(1))
        if call.in_place or not proxies or not parts or isinstance(result, list):
            return result
        return parts[0] if isinstance(result, Tensor) else type(result)(parts) if len(parts) == len(result) else result

    def _from_tape(self, tensor: Tensor, array: np.ndarray) -> None:
        with torch.enable_grad():
            if self.tape and (value := self.tape.value_of(array)) is not None:
                inexact = tensor.is_floating_point() or tensor.is_complex()
                self._proxies[tensor] = value.to(tensor.device, tensor.dtype if inexact else torch.float32)

    def _bridge(self, tensors: list[Tensor]) -> None:
        """Gives a proxy to each new tensor that resembles an earlier one, if it may have lost its history.

        That is so once the graph has ended in NumPy, and for a variable of an inner optimisation.
        """
        for tensor in tensors if self._anchors or self._aside else ():
            if id(tensor) in self.trace.weights:
                continue
            variable = self._aside and tensor.requires_grad and tensor.is_leaf
            if variable and not any(tensor is each for each in self._variables):
                self._variables.append(tensor)
            if (variable or self._anchors) and not (self.follows(tensor) or tensor in self._tried):
                self._tried[tensor] = True
                if self.tape and tensor.is_cpu and tensor.dtype != torch.bfloat16:  # `from_numpy` shows only by memory
                    self._from_tape(tensor, tensor.numpy(force=True))
                if tensor in self._proxies:
                    continue
                with torch.enable_grad():
                    proxy = bridge(
                        tensor, [*self._anchors[:1], self._images, *self._anchors[1:9]], self.window, self.twin
                    )
                if proxy is not None or (variable and self.unrolls):
                    self._proxies[tensor] = tensor.detach().clone().requires_grad_() if proxy is None else proxy
