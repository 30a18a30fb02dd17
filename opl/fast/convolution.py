"""A convolution that runs in planes where that is faster."""

import math
from collections.abc import Callable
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


def operator(module: nn.Module, like: Tensor, uses: int = 1) -> Callable[..., Tensor]:
    """Applies the module to an NCHW map like this one, and adds any further arguments. Valid until weights change."""
    if isinstance(module, Convolution) and is_stock(module, Convolution):
        return module._operator(like, uses)
    return lambda x, *addends: sum(addends, module(x))


class _Prepared(NamedTuple):
    spectrum: Tensor
    scheme: Scheme
    adjoint: Scheme


def _prepare(weight: Tensor, tiling: Tiling, dtype: torch.dtype) -> _Prepared:
    scheme, adjoint = schemes(tiling, dtype, weight.device)
    return _Prepared(planes.spectrum_of(weight.to(dtype), scheme), scheme, adjoint)


def _last(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1)


class _Convolve(torch.autograd.Function):
    """The convolution of x with a prepared kernel, plus a bias and any addends."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor, x: Tensor, kernel: _Prepared, *addends: Tensor) -> Tensor:
        ctx.save_for_backward(kernel.spectrum, x if ctx.needs_input_grad[0] else None)
        ctx.adjoint, ctx.shape, ctx.addends = kernel.adjoint, x.shape, len(addends)
        size = (math.ceil(side / kernel.scheme.tiling.stride) for side in x.shape[2:])
        result = memory.empty((len(x), len(bias), *size), x, memory.CHANNELS_LAST)
        terms = [bias.to(x.dtype).expand_as(_last(result)), *map(_last, addends)]
        planes.convolve(_last(x), kernel.spectrum, kernel.scheme, terms, _last(result))
        return result

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (spectrum, x), (of_weight, of_bias, of_x) = ctx.saved_tensors, wanted(ctx, 3)
        by_weight, by_x = None, memory.empty(ctx.shape, gradient, memory.CHANNELS_LAST) if of_x else None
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

    def _operator(self, like: Tensor, uses: int) -> Callable[..., Tensor]:
        weight, device, kernel_size = self.weight, like.device.type, self.kernel_size[0]
        reduced = torch.is_autocast_enabled(device) and weight.dtype == torch.float32
        dtype = torch.get_autocast_dtype(device) if reduced else weight.dtype
        job = costs.Job(like.shape, self.out_channels, kernel_size, self.stride[0], uses, self.training)
        side = costs.best_side(job, dtype, device) if self.tile_side is None else self.tile_side
        if not side:
            return self._direct
        if kernel_size == 3:
            dtype = torch.promote_types(dtype, torch.float32)  # Winograd's scheme would magnify coarser rounding
        tiling = Tiling.of(kernel_size, self.stride[0], (like.shape[2], like.shape[3]), side)
        if self.training and not like.is_cpu:  # comparing the weights would stall a GPU for longer than this takes
            with constants_on(like.device):
                kernel = _prepare(weight, tiling, dtype)
        else:
            kernel = self._prepared.get([weight], lambda: _prepare(weight, tiling, dtype), (tiling, dtype))

        def in_planes(x: Tensor, *addends: Tensor) -> Tensor:
            result = _Convolve.apply(weight[...], self.bias[...], x.to(dtype), kernel, *addends)  # views, for `wanted`
            return result if reduced else result.to(weight.dtype)

        return in_planes

    def _direct(self, x: Tensor, *addends: Tensor) -> Tensor:
        result = super().forward(x.to(self.weight.dtype))
        for addend in addends:
            result.add_(addend)
        return result
