"""Turns oscillators into the next drive."""

from collections.abc import Callable
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opl.fast.convolution import Convolution, is_stock, operator
from opl.fast.normalising import after_norm_and_relu
from opl.fast.spheres import Lengths

_WORTH_FUSING = 2**18  # elements
_HALF_FUSES_LATER = 16  # times; on half-precision maps, torch's own kernels lose only once they need fresh pages


class _Block(nn.ModuleList):
    """BatchNorm, ReLU and a 3 x 3 convolution."""

    def __init__(self, channels: int) -> None:
        super().__init__([nn.BatchNorm2d(channels), nn.ReLU(inplace=True), Convolution(channels, channels, 3)])

    def forward(self, x: Tensor, *addends: Tensor) -> Tensor:
        return self._on_activated(lambda activated: operator(self[2], x)(activated, *addends), x)

    def mean(self, x: Tensor) -> Tensor:
        """The output's mean over positions. Each tap sees the sum of a window, so nothing need be convolved."""
        x, (height, width) = self._on_activated(lambda activated: activated, x), x.shape[2:]
        rows, columns = (F.pad(x.new_ones(size), (1, 1)).unfold(0, size, 1).flip(0) / size for size in (height, width))
        windows = (rows[:, None, :, None] * columns[:, None]).reshape(9, -1) @ x.flatten(2).mT
        convolution = cast(Convolution, self[2])
        return F.linear(windows.mT.flatten(1), convolution.weight.flatten(1), convolution.bias)

    def _on_activated(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        norm, relu = self[0], self[1]
        usual = is_stock(norm, nn.BatchNorm2d) and norm.affine and norm.track_running_stats and is_stock(relu, nn.ReLU)
        least = _WORTH_FUSING if x.dtype.itemsize > 2 else _HALF_FUSES_LATER * _WORTH_FUSING
        if usual and cast(Tensor, norm.weight).dtype.itemsize > 2 and x.is_cpu and x.numel() >= least:
            return after_norm_and_relu(function, cast(nn.BatchNorm2d, norm), x)
        return function(relu(norm(x)))


class Readout(nn.Module):
    """Lengths of linear combinations of the oscillators, then three convolutions."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.pairs = Convolution(channels, 2 * channels, 3)
        self.bias = nn.Parameter(torch.zeros(channels))
        self.residual = nn.ModuleList([_Block(channels), _Block(channels)])
        self.output = _Block(channels)

    def forward(self, x: Tensor, pooled: bool = False) -> Tensor:
        """The next drive or, if `pooled`, its mean over positions."""
        drive = Lengths.apply(self.pairs(x), self.bias)
        first, second = self.residual
        drive = second(first(drive), drive)
        if pooled and is_stock(self.output, _Block) and is_stock(self.output[2], Convolution):
            return self.output.mean(drive)
        return self.output(drive).mean((2, 3)) if pooled else self.output(drive)
