"""A convolution that runs in planes where that is faster."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from neurobust.caching import WeightCache
from opl import costs, memory, planes
from opl.schemes import Scheme, Shape, scheme


class _Prepared(NamedTuple):
    spectrum: Tensor
    scheme: Scheme
    mirrored: Scheme


def _last(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1)


class _Convolve(torch.autograd.Function):
    """Convolution with a constant kernel, plus addends. The input's gradient is the flipped kernel's convolution."""

    @staticmethod
    def forward(ctx: Any, kernel: _Prepared, x: Tensor, *addends: Tensor) -> Tensor:
        ctx.kernel, ctx.addends = kernel, len(addends)
        result = memory.empty((len(x), kernel.spectrum.shape[3], *x.shape[2:]), x, memory.CHANNELS_LAST)
        planes.convolve(_last(x), kernel.spectrum, kernel.scheme, [_last(each) for each in addends], _last(result))
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        spectrum, forward, mirrored = ctx.kernel
        adjoint = _Prepared(spectrum.mT, mirrored, forward)
        return None, _Convolve.apply(adjoint, gradient) if ctx.needs_input_grad[1] else None, *[gradient] * ctx.addends


class _Bias(torch.autograd.Function):
    """The bias term, which also carries the kernel's gradient.

    As a branch of its own in the graph, it is skipped whenever only the input's gradient is asked for.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor, x: Tensor, scheme: Scheme) -> Tensor:
        ctx.save_for_backward(x)
        ctx.scheme = scheme
        return bias[:, None, None].expand(len(x), -1, *x.shape[2:])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (x,) = ctx.saved_tensors
        by_kernel = planes.kernel_gradient(_last(x), _last(gradient).to(x.dtype), ctx.scheme)
        return by_kernel, _last(gradient).sum((1, 2)).sum(0), None, None


class Convolution(nn.Conv2d):
    """A square "same" convolution with bias.

    Attributes:
        tile_side: Forces planes with tiles of at most this side, or with 0 the direct method. None chooses by shape.
    """

    bias: Tensor

    def __init__(self, inputs: int, outputs: int, kernel_size: int) -> None:
        super().__init__(inputs, outputs, kernel_size, padding=kernel_size // 2)
        self.tile_side: int | None = None
        self._prepared = WeightCache[_Prepared]()

    def forward(self, x: Tensor, *addends: Tensor) -> Tensor:
        """The convolution of NCHW `x`, plus the addends."""
        return self.operator(x)(x, *addends)

    def operator(self, like: Tensor, uses: int = 1) -> Callable[..., Tensor]:
        """`forward` for `uses` maps like this one, valid until the weights change."""
        device, size, kernel_size = like.device.type, (like.shape[2], like.shape[3]), self.kernel_size[0]
        reduced = torch.is_autocast_enabled(device) and self.weight.dtype == torch.float32
        dtype = torch.get_autocast_dtype(device) if reduced else self.weight.dtype
        job = costs.Job(like.shape, self.out_channels, kernel_size, uses, self.training)
        side = costs.best_side(job, dtype, device) if self.tile_side is None else self.tile_side
        if not side:
            return self._direct
        if kernel_size == 3:
            dtype = torch.promote_types(dtype, torch.float32)  # Winograd's scheme would magnify coarser rounding
        key = Shape.of(kernel_size, size, side), dtype
        kernel = self._prepared.get([self.weight], lambda: self._prepare(*key), key)

        def in_planes(x: Tensor, *addends: Tensor) -> Tensor:
            x = x.to(dtype)
            return _Convolve.apply(kernel, x, _Bias.apply(self.weight, self.bias, x.detach(), kernel.scheme), *addends)

        return in_planes

    def _direct(self, x: Tensor, *addends: Tensor) -> Tensor:
        result = super().forward(x.to(self.weight.dtype))
        for addend in addends:
            result.add_(addend)
        return result

    def _prepare(self, shape: Shape, dtype: torch.dtype) -> _Prepared:
        forward, mirrored = (scheme(shape, mirror, dtype, self.weight.device) for mirror in (False, True))
        return _Prepared(planes.spectrum_of(self.weight.to(dtype), forward), forward, mirrored)
