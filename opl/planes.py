"""A "same" convolution as five real matrix products.

Along one axis, a k-tap convolution of n samples is a circular one of length n + k // 2. The DFT makes that a product
per frequency, and Gauss's trick writes each complex product as three real ones, called planes here:

    y = synthesis @ ((analysis @ x) * (taps @ w))

In two dimensions the same holds along H and along W, and the product in each plane is a C x C matrix.
Feature maps are laid out (H, W, B, C), so that every step is `mm` or `bmm`.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

_CPU_BLOCK = 2**19  # elements worked on at a time, so that the middle three products stay in cache


class Axis(NamedTuple):
    """The three matrices of one axis: (planes, n), (planes, k) and (n, planes)."""

    analysis: Tensor
    taps: Tensor
    synthesis: Tensor

    def transposed(self) -> "Axis":
        """The axis of the adjoint convolution."""
        return Axis(self.synthesis.T, self.taps, self.analysis.T)


def plane_count(size: int, kernel_size: int) -> int:
    """One plane for each real frequency and three for each conjugate pair."""
    period = size + kernel_size // 2
    return 3 * ((period - 1) // 2) + 2 - period % 2


@lru_cache(maxsize=256)
def axis(size: int, kernel_size: int, dtype: torch.dtype, device: torch.device) -> Axis:
    """The matrices for `size` samples and `kernel_size` taps, computed in float64."""
    period = size + kernel_size // 2
    positions = torch.arange(size, dtype=torch.float64, device="cpu")
    offsets = torch.arange(kernel_size, dtype=torch.float64, device="cpu") - kernel_size // 2
    planes = []
    for frequency in range(period // 2 + 1):
        angle = 2 * math.pi * frequency / period
        cos, sin = (angle * positions).cos(), (angle * positions).sin()
        real, imaginary = (angle * offsets).cos(), (angle * offsets).sin()
        if 2 * frequency % period == 0:
            planes.append((cos, real, cos / period))
        else:
            planes.append((cos - sin, real, 2 * (cos - sin) / period))
            planes.append((cos, imaginary - real, -2 * sin / period))
            planes.append((-sin, real + imaginary, -2 * cos / period))
    analysis, taps, synthesis = (torch.stack(rows).to(device, dtype) for rows in zip(*planes, strict=True))
    return Axis(analysis, taps, synthesis.T)


def spectrum_of(weight: Tensor, rows: Axis, columns: Axis) -> Tensor:
    """Turns an (out, in, k, k) kernel into (row planes, column planes, in, out)."""
    outputs, inputs, size, _ = weight.shape
    along_width = columns.taps @ weight.permute(2, 3, 1, 0).reshape(size, size, -1)
    return (rows.taps @ along_width.flatten(1)).view(len(rows.taps), -1, inputs, outputs)


def convolve(x: Tensor, spectrum: Tensor, rows: Axis, columns: Axis) -> Tensor:
    """Convolves (H, W, B, C) maps with a kernel that keeps the number of channels."""
    height, width, batch, channels = x.shape
    result = x.new_empty(height, width, batch, channels)
    lines = (rows.analysis @ x.reshape(height, -1)).view(-1, width, batch * channels)
    for block in _blocks(lines, columns):
        planes = (columns.analysis @ lines[block]).view(-1, batch, channels)
        mixed = planes @ spectrum[block].flatten(0, 1)
        torch.matmul(columns.synthesis, mixed.view(-1, len(columns.taps), batch * channels), out=lines[block])
    torch.mm(rows.synthesis, lines.flatten(1), out=result.view(height, -1))
    return result


def kernel_gradient(x: Tensor, gradient: Tensor, rows: Axis, columns: Axis) -> Tensor:
    """The (out, in, k, k) gradient of the kernel, given the input of `convolve` and the gradient of its result."""
    height, width, batch, channels = x.shape
    size = rows.taps.shape[1]
    x_lines = (rows.analysis @ x.reshape(height, -1)).view(-1, width, batch * channels)
    gradient_lines = (rows.synthesis.T @ gradient.reshape(height, -1)).view_as(x_lines)
    along_height = x.new_empty(len(x_lines), size, channels * channels)
    for block in _blocks(x_lines, columns):
        x_planes = (columns.analysis @ x_lines[block]).view(-1, batch, channels)
        gradient_planes = (columns.synthesis.T @ gradient_lines[block]).view_as(x_planes)
        products = (gradient_planes.mT @ x_planes).view(-1, len(columns.taps), channels * channels)
        torch.matmul(columns.taps.T, products, out=along_height[block])
    return (rows.taps.T @ along_height.flatten(1)).view(size, size, channels, channels).permute(2, 3, 0, 1)


def _blocks(lines: Tensor, columns: Axis) -> Iterator[slice]:
    count = max(1, _CPU_BLOCK // (len(columns.taps) * lines.shape[2])) if lines.is_cpu else len(lines)
    return (slice(start, start + count) for start in range(0, len(lines), count))
