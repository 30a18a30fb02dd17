"""A convolution that runs in planes where that is faster."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from neurobust.caching import WeightCache, constants_on
from opl import costs, memory, planes
from opl.gradients import first_order
from opl.schemes import Scheme, Shape, scheme


class _Prepared(NamedTuple):
    spectrum: Tensor
    scheme: Scheme
    mirrored: Scheme


def _prepare(weight: Tensor, shape: Shape, dtype: torch.dtype) -> _Prepared:
    forward, mirrored = (scheme(shape, mirror, dtype, weight.device) for mirror in (False, True))
    return _Prepared(planes.spectrum_of(weight.to(dtype), forward), forward, mirrored)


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
        return bias.to(x.dtype)[:, None, None].expand(len(x), -1, *x.shape[2:])

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (x,) = ctx.saved_tensors
        by_kernel = planes.kernel_gradient(_last(x), _last(gradient), ctx.scheme)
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

    @property
    def hooked(self) -> bool:
        """Whether hooks, such as those of pruning, need the module itself to be called."""
        return bool(self._forward_hooks or self._forward_pre_hooks or self._backward_hooks or self._backward_pre_hooks)

    def forward(self, x: Tensor) -> Tensor:
        return self._operator(x, 1)(x)

    def operator(self, like: Tensor, uses: int = 1) -> Callable[..., Tensor]:
        """Convolves an NCHW map like this one and adds any further arguments. It is valid until the weights change."""
        return (lambda x, *addends: sum(addends, self(x))) if self.hooked else self._operator(like, uses)

    def _operator(self, like: Tensor, uses: int) -> Callable[..., Tensor]:
        weight, device, kernel_size = self.weight, like.device.type, self.kernel_size[0]
        reduced = torch.is_autocast_enabled(device) and weight.dtype == torch.float32
        dtype = torch.get_autocast_dtype(device) if reduced else weight.dtype
        job = costs.Job(like.shape, self.out_channels, kernel_size, uses, self.training)
        side = costs.best_side(job, dtype, device) if self.tile_side is None else self.tile_side
        if not side:
            return self._direct
        if kernel_size == 3:
            dtype = torch.promote_types(dtype, torch.float32)  # Winograd's scheme would magnify coarser rounding
        shape = Shape.of(kernel_size, (like.shape[2], like.shape[3]), side)
        if self.training and not like.is_cpu:  # comparing the weights would stall a GPU for longer than this takes
            with constants_on(like.device):
                kernel = _prepare(weight, shape, dtype)
        else:
            kernel = self._prepared.get([weight], lambda: _prepare(weight, shape, dtype), (shape, dtype))

        def in_planes(x: Tensor, *addends: Tensor) -> Tensor:
            x = x.to(dtype)
            result = _Convolve.apply(kernel, x, _Bias.apply(weight, self.bias, x.detach(), kernel.scheme), *addends)
            return result if reduced else result.to(weight.dtype)

        return in_planes

    def _direct(self, x: Tensor, *addends: Tensor) -> Tensor:
        result = super().forward(x.to(self.weight.dtype))
        for addend in addends:
            result.add_(addend)
        return result
