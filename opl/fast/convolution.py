"""A convolution that runs in planes where that is faster."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from neurobust.runtime.caching import WeightCache, constants_on
from neurobust.runtime.gradients import first_order, wanted
from opl.fast import costs, memory, planes
from opl.fast.schemes import Scheme, Tiling, schemes


def is_stock(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether a fast path may do the module's work without calling it: no subclass, patch or hook has changed it."""
    hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    return type(module) is kind and "forward" not in vars(module) and not hooks


def operator(module: nn.Module, like: Tensor, uses: int = 1, scale: Tensor | None = None) -> Callable[..., Tensor]:
    """Applies the module to an NCHW map like this one, times any `scale`, and adds any further arguments.

    It is valid until the weights change.
    """
    if isinstance(module, Convolution) and is_stock(module, Convolution):
        return module._operator(like, uses, scale)
    return lambda x, *addends: sum(addends, module(x) if scale is None else scale * module(x))


class _Prepared(NamedTuple):
    spectrum: Tensor
    scheme: Scheme
    adjoint: Scheme


def _prepare(weight: Tensor, tiling: Tiling, dtype: torch.dtype) -> _Prepared:
    scheme, adjoint = schemes(tiling, dtype, weight.device)
    return _Prepared(planes.spectrum_of(weight, scheme), scheme, adjoint)


def _last(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1)


def _widest(*tensors: Tensor) -> torch.dtype:
    return reduce(torch.promote_types, (each.dtype for each in tensors))


class _Convolve(torch.autograd.Function):
    """The convolution of x with a prepared kernel, plus a bias and any addends, in the widest of their types."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor, x: Tensor, kernel: _Prepared, *addends: Tensor) -> Tensor:
        ctx.save_for_backward(kernel.spectrum, x if ctx.needs_input_grad[0] else None)
        ctx.adjoint, ctx.shape, ctx.dtype, ctx.addends = kernel.adjoint, x.shape, x.dtype, len(addends)
        size = (math.ceil(side / kernel.scheme.tiling.stride) for side in x.shape[2:])
        dtype = _widest(kernel.spectrum, *addends)
        result = memory.empty((len(x), len(bias), *size), x, memory.CHANNELS_LAST, dtype)
        terms = [bias.to(dtype).expand_as(_last(result)), *map(_last, addends)]
        planes.convolve(_last(x), kernel.spectrum, kernel.scheme, terms, _last(result))
        return result

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (spectrum, x), (of_weight, of_bias, of_x) = ctx.saved_tensors, wanted(ctx, 3)
        by_weight, by_x = None, memory.empty(ctx.shape, gradient, memory.CHANNELS_LAST, ctx.dtype) if of_x else None
        if of_weight:
            into = None if by_x is None else _last(by_x)
            by_weight = planes.gradients(_last(gradient), _last(x), spectrum, ctx.adjoint, into)
        elif by_x is not None:
            planes.convolve(_last(gradient), spectrum.mT, ctx.adjoint, [], _last(by_x))
        by_bias = _last(gradient).sum((1, 2)).sum(0) if of_bias else None
        return by_weight, by_bias, by_x, None, *[gradient] * ctx.addends


class Convolution(nn.Conv2d):
    """A square "same" convolution with bias. One of 3 x 3 may have stride 2.

    Attributes:
        tile_side: Forces planes with tiles of at most this side, or with 0 the direct method. None chooses by shape.
    """

    bias: Tensor

    def __init__(self, inputs: int, outputs: int, kernel_size: int, stride: int = 1) -> None:
        super().__init__(inputs, outputs, kernel_size, stride, padding=kernel_size // 2)
        self.tile_side: int | None = None
        self._prepared = WeightCache[_Prepared]()

    def forward(self, x: Tensor) -> Tensor:
        return self._operator(x, 1)(x)

    def _operator(self, like: Tensor, uses: int, scale: Tensor | None = None) -> Callable[..., Tensor]:
        weight, bias = (self.weight, self.bias) if scale is None else (scale * self.weight, scale * self.bias)
        device, kernel_size = like.device.type, self.kernel_size[0]
        reduced = torch.is_autocast_enabled(device) and weight.dtype == torch.float32
        dtype = torch.get_autocast_dtype(device) if reduced else weight.dtype
        job = costs.Job(like.shape, self.out_channels, kernel_size, self.stride[0], uses, self.training)
        side = costs.best_side(job, dtype, device) if self.tile_side is None else self.tile_side
        if not side:
            return partial(self._direct, weight.to(dtype), bias.to(dtype))
        tiling = job.tiling(side, dtype)
        if like.is_cpu:
            kernel = self._prepared.get([weight], lambda: _prepare(weight, tiling, dtype), (tiling, dtype))
        else:  # comparing the weights would stall a GPU for longer than this takes
            with constants_on(like.device):
                kernel = _prepare(weight, tiling, dtype)
        return lambda x, *addends: _Convolve.apply(weight[...], bias[...], x, kernel, *addends)  # views, for `wanted`

    def _direct(self, weight: Tensor, bias: Tensor, x: Tensor, *addends: Tensor) -> Tensor:
        result = self._conv_forward(x.to(weight.dtype), weight, bias).to(_widest(weight, *addends))
        for addend in addends:
            result.add_(addend)
        return result
