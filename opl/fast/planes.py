"""A convolution as a few matrix products: tiles to planes, a product of channels in each plane, and back.

Feature maps are (B, H, W, C), tiles are (rows, columns, tiles, C) and planes are (planes, tiles, C), so every product
reads and writes contiguously. A CPU takes a few images and, unless they are small, one group of planes at a time, so
that the products stay in cache. A GPU takes everything at once. The arithmetic has the precision of the scheme, and
maps are converted as they are cut into tiles and put together.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from neurobust.runtime.products import multiply
from opl.fast import memory
from opl.fast.schemes import Pair, Scheme, Tiling, Transform, Windows

_CPU_BLOCK = 2**20  # elements in the planes of one group
_CPU_WHOLE = 2**22  # elements in the planes of all groups, up to which they are taken at once
_GRADIENT_TILES = 512  # the fewest whose share of the kernel's gradient is worth taking out of planes


def in_blocks(x: Tensor) -> bool:
    return x.is_cpu


def images_at_once(tiling: Tiling, batch: int, output_size: Pair, channels: int, least: int = 1) -> int:
    """As many as fit a CPU's cache, but enough to pay for reading the spectrum once more, and for `least` tiles."""
    groups, planes = tiling.planes
    tiles = max(_CPU_BLOCK // (planes * channels), min(channels // 2, 256) if groups == 1 else 128, least)
    return math.ceil(batch / math.ceil(batch * math.prod(tiling.counts(output_size)) / tiles))


def groups_at_once(tiling: Tiling, tiles: int, channels: int, blocks: bool) -> int:
    return 1 if blocks and math.prod(tiling.planes) * tiles * channels > _CPU_WHOLE else tiling.planes[0]


def spectrum_of(weight: Tensor, scheme: Scheme) -> Tensor:
    """Turns an (out, in, k, k) kernel into (groups, planes of a group, in, out)."""
    taps = _copy(weight.flatten(2).flatten(0, 1).T, scheme.dtype).view(*weight.shape[2:], *weight.shape[:2])
    ((_, planes),) = _analyse(taps, scheme.taps, scheme.tiling.planes[0])
    return planes.unflatten(0, scheme.tiling.planes).mT


def convolve(x: Tensor, spectrum: Tensor, scheme: Scheme, addends: Sequence[Tensor], result: Tensor) -> None:
    """result <- the convolution of x, plus the addends, which have its shape."""
    for images, _, blocks in _planes(x, scheme, result):
        output = _Synthesis(scheme.synthesis, scheme.tiling.tile)
        for groups, planes in blocks:
            output.add(_product(planes, spectrum[groups].flatten(0, 1)))
        _scatter(output.tiles, [addend[images] for addend in addends], result[images])


def gradients(gradient: Tensor, x: Tensor, spectrum: Tensor, adjoint: Scheme, by_x: Tensor | None) -> Tensor:
    """The (out, in, k, k) gradient of the kernel of `convolve`. That of x shares its planes, and goes into `by_x`."""
    tiling, size = adjoint.tiling, adjoint.tiling.kernel_size
    counts = tiling.counts((x.shape[1], x.shape[2]))
    precise, total = torch.promote_types(adjoint.dtype, torch.float32), None
    for images, step, blocks in _planes(gradient, adjoint, x, _GRADIENT_TILES):
        tiles = _gather(x[images], Windows(tiling.tile, tiling.tile), counts, adjoint.dtype)
        kernel, output = _Synthesis(adjoint.taps, (size, size)), _Synthesis(adjoint.synthesis, tiling.tile)
        for (groups, planes), (_, x_planes) in zip(blocks, _analyse(tiles, adjoint.synthesis, step), strict=True):
            kernel.add(_product(planes.mT, x_planes))
            if by_x is not None:
                output.add(_product(planes, spectrum[groups].flatten(0, 1).mT))
        share = kernel.tiles if kernel.tiles.dtype == precise else _copy(kernel.tiles, precise)
        total = share if total is None else total.add_(share)
        if by_x is not None:
            _scatter(output.tiles, [], by_x[images])
    assert total is not None
    by_weight = memory.empty((*total.shape[2:], size, size), total)  # autograd would copy a view
    by_weight.view(-1, size**2).copy_(total.view(size**2, -1).T)
    return by_weight


def _planes(
    x: Tensor, scheme: Scheme, result: Tensor, least: int = 1
) -> Iterator[tuple[slice, int, Iterator[tuple[slice, Tensor]]]]:
    """Yields some images at a time, the number of groups in a block, and the blocks of their planes."""
    tiling, (batch, height, width, outputs) = scheme.tiling, result.shape
    channels, counts = max(x.shape[3], outputs), tiling.counts((height, width))
    size = images_at_once(tiling, batch, (height, width), channels, least) if in_blocks(x) else batch
    step = groups_at_once(tiling, size * math.prod(counts), channels, in_blocks(x))
    for images in (slice(start, start + size) for start in range(0, batch, size)):
        yield images, step, _analyse(_gather(x[images], tiling.windows, counts, scheme.dtype), scheme.analysis, step)


def _gather(x: Tensor, windows: Windows, counts: Pair, dtype: torch.dtype) -> Tensor:
    """Cuts maps into tiles, with zeros past the edges."""
    (batch, height, width, channels), (size, step, (top, left)) = x.shape, windows
    padded = (batch, (counts[0] - 1) * step[0] + size[0], (counts[1] - 1) * step[1] + size[1], channels)
    if x.shape != padded:
        x, inner = memory.empty(padded, x, dtype=dtype).zero_(), x
        x[:, top : top + height, left : left + width] = inner
    tiles = x.unfold(1, size[0], step[0]).unfold(2, size[1], step[1])
    return _copy(tiles.permute(4, 5, 0, 1, 2, 3), dtype).flatten(2, 4)


def _scatter(tiles: Tensor, addends: Sequence[Tensor], result: Tensor) -> None:
    batch, height, width, channels = result.shape
    rows, columns, _, _ = tiles.shape
    maps = tiles.view(rows, columns, batch, -1, math.ceil(width / columns), channels).permute(2, 3, 0, 4, 1, 5)
    if height % rows or width % columns:
        maps = maps.flatten(3, 4).flatten(1, 2)[:, :height, :width]
    if addends and maps.dtype == result.dtype:
        first, *addends = addends
        torch.add(maps, first.view(maps.shape), out=result.view(maps.shape))
    else:
        result.view(maps.shape).copy_(maps)
    for addend in addends:
        result.add_(addend)


def _analyse(tiles: Tensor, transform: Transform, step: int) -> Iterator[tuple[slice, Tensor]]:
    """Yields `step` groups at a time, with their planes."""
    _, _, count, channels = tiles.shape
    lines = tiles if transform.rows is None else _product(transform.rows, tiles.flatten(1))
    lines = lines.view(-1, transform.within.shape[1], count * channels)
    del tiles
    for groups in (slice(start, start + step) for start in range(0, len(lines), step)):
        yield groups, _product(transform.within.expand(step, -1, -1), lines[groups]).view(-1, count, channels)


class _Synthesis:
    """The transpose of `_analyse`: takes its blocks of planes in order, and after the last has `tiles` of one size."""

    tiles: Tensor

    def __init__(self, transform: Transform, size: Pair) -> None:
        self._rows, self._within, self._size, self._done = transform.rows, transform.within.T, size, 0

    def add(self, planes: Tensor) -> None:
        (positions, each), (total, count, channels) = self._within.shape, planes.shape
        groups, step = 1 if self._rows is None else len(self._rows) // 2, total // each
        if not self._done:
            self._lines = memory.empty((groups, positions, count * channels), planes)
        multiply(self._within.expand(step, -1, -1), planes.view(step, each, -1), self._lines[self._done :][:step])
        self._done += step
        if self._done == groups:
            lines = self._lines if self._rows is None else _product(self._rows.T, self._lines.view(2 * groups, -1))
            self.tiles = lines.view(*self._size, count, channels)


def _copy(x: Tensor, dtype: torch.dtype) -> Tensor:
    return memory.empty(x.shape, x, dtype=dtype).copy_(x)


def _product(left: Tensor, right: Tensor) -> Tensor:
    return multiply(left, right, memory.empty((*left.shape[:-1], right.shape[-1]), right))
