"""A convolution as a few batched matrix products: tiles to planes, a product of channels in each plane, and back.

Feature maps are (B, H, W, C). A CPU takes a few images and, unless they are small, one group of planes at a time, so
that the products stay in cache. A GPU takes everything at once. Each `bmm` writes contiguously, or it would be slow.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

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
    spectrum = memory.empty((*scheme.tiling.planes, *weight.shape[:2]), weight)
    step = groups_at_once(scheme.tiling, weight.shape[0], weight.shape[1], in_blocks(weight))
    for groups, planes in _analyse(_contiguous(weight.permute(0, 2, 3, 1)), scheme.taps, step):
        spectrum[groups].flatten(0, 1).copy_(planes)
    return spectrum.mT


def convolve(x: Tensor, spectrum: Tensor, scheme: Scheme, addends: Sequence[Tensor], result: Tensor) -> None:
    """result <- the convolution of x, plus the addends, which have its shape."""
    for images, _, blocks in _planes(x, scheme, result):
        output = _Synthesis(scheme.synthesis, scheme.tiling.tile)
        for groups, planes in blocks:
            output.add(_mix(planes, spectrum[groups].flatten(0, 1)))
        _scatter(output.tiles, [addend[images] for addend in addends], result[images])


def gradients(gradient: Tensor, x: Tensor, spectrum: Tensor, adjoint: Scheme, by_x: Tensor | None) -> Tensor:
    """The (out, in, k, k) gradient of the kernel of `convolve`. That of x shares its planes, and goes into `by_x`."""
    tiling, size = adjoint.tiling, adjoint.tiling.kernel_size
    counts = tiling.counts((x.shape[1], x.shape[2]))
    total = memory.empty((gradient.shape[3], size, size, x.shape[3]), x).zero_()
    for images, step, blocks in _planes(gradient, adjoint, x, _GRADIENT_TILES):
        of_x = _analyse(_gather(x[images], Windows(tiling.tile, tiling.tile), counts), adjoint.synthesis, step)
        kernel, output = _Synthesis(adjoint.taps, (size, size)), _Synthesis(adjoint.synthesis, tiling.tile)
        for (groups, planes), (_, x_planes) in zip(blocks, of_x, strict=True):
            kernel.add(_mix(planes.mT, x_planes))
            if by_x is not None:
                output.add(_mix(planes, spectrum[groups].flatten(0, 1).mT))
        total += kernel.tiles
        if by_x is not None:
            _scatter(output.tiles, [], by_x[images])
    return _contiguous(total.permute(0, 3, 1, 2))


def _planes(
    x: Tensor, scheme: Scheme, result: Tensor, least: int = 1
) -> Iterator[tuple[slice, int, Iterator[tuple[slice, Tensor]]]]:
    """Yields some images at a time, the number of groups in a block, and the blocks of their planes."""
    tiling, (batch, height, width, outputs) = scheme.tiling, result.shape
    channels, counts = max(x.shape[3], outputs), tiling.counts((height, width))
    size = images_at_once(tiling, batch, (height, width), channels, least) if in_blocks(x) else batch
    step = groups_at_once(tiling, size * math.prod(counts), channels, in_blocks(x))
    for images in (slice(start, start + size) for start in range(0, batch, size)):
        yield images, step, _analyse(_gather(x[images], tiling.windows, counts), scheme.analysis, step)


def _gather(x: Tensor, windows: Windows, counts: Pair) -> Tensor:
    """Cuts (B, H, W, C) into (tiles, rows, columns, C), with zeros past the edges."""
    (batch, height, width, channels), (size, step, (top, left)) = x.shape, windows
    padded = (batch, (counts[0] - 1) * step[0] + size[0], (counts[1] - 1) * step[1] + size[1], channels)
    if x.shape != padded:
        x, inner = memory.empty(padded, x).zero_(), x
        x[:, top : top + height, left : left + width] = inner
    return _contiguous(x.unfold(1, size[0], step[0]).unfold(2, size[1], step[1]).movedim(3, 5)).flatten(0, 2)


def _scatter(tiles: Tensor, addends: Sequence[Tensor], result: Tensor) -> None:
    batch, height, width, channels = result.shape
    _, rows, columns, _ = tiles.shape
    maps = tiles.view(batch, -1, math.ceil(width / columns), rows, columns, channels).transpose(2, 3)
    if height % rows or width % columns:
        maps = maps.flatten(3, 4).flatten(1, 2)[:, :height, :width]
    if not addends:
        result.view(maps.shape).copy_(maps)
        return
    torch.add(maps, addends[0].view(maps.shape), out=result.view(maps.shape))
    for addend in addends[1:]:
        result.add_(addend)


def _analyse(tiles: Tensor, transform: Transform, step: int) -> Iterator[tuple[slice, Tensor]]:
    """Yields one group at a time or all at once, with their planes as (planes, tiles, C)."""
    count, *_, channels = tiles.shape
    each, positions = transform.within.shape
    lines = tiles if transform.rows is None else _apply(transform.rows, tiles.flatten(2))
    lines = lines.view(count, -1, positions, channels)
    planes = memory.empty((count * step, each, channels), tiles)
    by_plane = planes.view(count, -1, channels).transpose(0, 1)
    for start in range(0, lines.shape[1], step):
        _apply(transform.within, lines[:, start : start + step].flatten(0, 1), planes)
        yield slice(start, start + step), by_plane


def _mix(planes: Tensor, matrices: Tensor) -> Tensor:
    return torch.bmm(planes, matrices, out=memory.empty((*planes.shape[:2], matrices.shape[2]), planes))


class _Synthesis:
    """The transpose of `_analyse`: takes its blocks of planes in order, and after the last has `tiles` of one size."""

    tiles: Tensor

    def __init__(self, transform: Transform, size: Pair) -> None:
        self._rows, self._within, self._size, self._done = transform.rows, transform.within.T, size, 0

    def add(self, planes: Tensor) -> None:
        (total, count, channels), (rows, columns) = planes.shape, self._size
        if self._rows is None:
            self.tiles = _apply(self._within, planes.transpose(0, 1)).view(count, rows, columns, channels)
        elif total > (each := self._within.shape[1]):  # all groups, so the tiles can lie side by side in long rows
            lines = _apply(self._within, planes.view(-1, each, count * channels)).view(len(self._rows), columns, -1)
            self.tiles = _apply(self._rows.T, lines.transpose(0, 1)).unflatten(2, (count, -1)).permute(2, 1, 0, 3)
        else:
            if not self._done:
                self._lines = memory.empty((len(self._rows), count, columns, channels), planes)
            for part in self._within.chunk(2):
                _apply(part, planes.transpose(0, 1), self._lines[self._done])
                self._done += 1
            if self._done == len(self._rows):
                self.tiles = _apply(self._rows.T, self._lines.flatten(2).transpose(0, 1)).unflatten(2, (columns, -1))


def _contiguous(x: Tensor) -> Tensor:
    return x if x.is_contiguous() else memory.empty(x.shape, x).copy_(x)


def _apply(matrix: Tensor, stack: Tensor, out: Tensor | None = None) -> Tensor:
    count, _, channels = stack.shape
    out = memory.empty((count, len(matrix), channels), stack) if out is None else out
    return torch.bmm(matrix.expand(count, -1, -1), stack, out=out)
