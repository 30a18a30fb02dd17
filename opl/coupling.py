"""The coupling J between oscillators: a convolution that runs in planes where that is faster."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from neurobust.caching import WeightCache
from opl import planes

_MAX_SPECTRUM = 2**28  # elements; larger kernel spectra cost more memory than the time they save is worth


class _Prepared(NamedTuple):
    spectrum: Tensor
    rows: planes.Axis
    columns: planes.Axis


class _Convolution(torch.autograd.Function):
    """Convolution with a constant kernel. Its gradient is the adjoint convolution."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: _Prepared) -> Tensor:
        ctx.kernel = kernel
        return planes.convolve(x, kernel.spectrum, kernel.rows, kernel.columns)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        spectrum, rows, columns = ctx.kernel
        return _Convolution.apply(gradient, _Prepared(spectrum.mT, rows.transposed(), columns.transposed())), None


class _Bias(torch.autograd.Function):
    """The bias term, which also carries the kernel's gradient.

    As a branch of its own in the graph, it is skipped whenever only the input's gradient is asked for.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor, x: Tensor, kernel: _Prepared) -> Tensor:
        ctx.save_for_backward(x)
        ctx.axes = kernel.rows, kernel.columns
        return bias.expand(x.shape)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (x,) = ctx.saved_tensors
        return planes.kernel_gradient(x, gradient.to(x.dtype), *ctx.axes), gradient.flatten(0, 2).sum(0), None, None


class Coupling(nn.Conv2d):
    """A square "same" convolution with bias, from `channels` to `channels`.

    Attributes:
        use_planes: True or False forces a method; None chooses by shape.
    """

    bias: Tensor

    def __init__(self, channels: int, kernel_size: int) -> None:
        super().__init__(channels, channels, kernel_size, padding=kernel_size // 2)
        self.use_planes: bool | None = None
        self._prepared = WeightCache[_Prepared]()

    def operator(self, like: Tensor) -> tuple[tuple[int, ...], Callable[[Tensor], Tensor]]:
        """J for maps like the NCHW tensor `like`, valid until the weights change.

        Returns:
            The order of dimensions that J takes and gives, with channels last, and J itself.
        """
        if not (self._planes_win(*like.shape) if self.use_planes is None else self.use_planes):
            return (0, 2, 3, 1), lambda x: self(x.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        device = like.device.type
        reduced = torch.is_autocast_enabled(device) and self.weight.dtype == torch.float32
        dtype = torch.get_autocast_dtype(device) if reduced else self.weight.dtype
        key = (like.shape[2], like.shape[3], dtype)
        kernel = self._prepared.get([self.weight], lambda: self._prepare(*key), key)

        def couple(x: Tensor) -> Tensor:
            x = x.to(dtype)
            coupled = _Convolution.apply(x, kernel).to(self.bias.dtype)
            return coupled.add_(_Bias.apply(self.weight, self.bias, x.detach(), kernel))

        return (2, 3, 0, 1), couple

    def _planes_win(self, batch: int, channels: int, height: int, width: int) -> bool:
        """Compares estimated costs, in multiply-adds of a direct convolution per channel."""
        size = self.kernel_size[0]
        rows, columns = planes.plane_count(height, size), planes.plane_count(width, size)
        if rows * columns * channels**2 > _MAX_SPECTRUM:
            return False
        transforms = 2 * rows * width * (height + columns)
        streaming = 16 * rows * columns * channels
        in_planes = 2 * batch * (transforms + rows * columns * channels) + streaming
        return in_planes < batch * height * width * size**2 * channels

    def _prepare(self, height: int, width: int, dtype: torch.dtype) -> _Prepared:
        rows, columns = (planes.axis(n, self.kernel_size[0], dtype, self.weight.device) for n in (height, width))
        return _Prepared(planes.spectrum_of(self.weight.to(dtype), rows, columns), rows, columns)
