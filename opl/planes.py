"""A "same" convolution as a few batched matrix products: tiles to planes, a C x C product in each plane, and back.

Feature maps are (B, H, W, C). A CPU takes a few images and one group of planes at a time, so that the products stay in
cache, and its `bmm` is fast only if it writes contiguously. A GPU takes everything at once.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from opl import memory
from opl.schemes import Scheme, Shape, Transform

_CPU_BLOCK = 2**19  # elements in the planes of one group
_GRADIENT_TILES = 256  # the fewest whose share of the kernel's gradient is worth taking out of planes


def in_blocks(x: Tensor) -> bool:
    return x.is_cpu


def tile_counts(shape: Shape, size: Sequence[int]) -> tuple[int, int]:
    return math.ceil(size[0] / shape.tile[0]), math.ceil(size[1] / shape.tile[1])


def images_at_once(shape: Shape, batch: int, size: Sequence[int], channels: int, least: int = 1) -> int:
    """As many as fit a CPU's cache, but enough to pay for reading the spectrum once more."""
    groups, planes = shape.planes
    tiles = max(_CPU_BLOCK // (planes * channels), min(channels // 2, 256) if groups == 1 else 128, least)
    return math.ceil(batch / math.ceil(batch * math.prod(tile_counts(shape, size)) / tiles))


def spectrum_of(weight: Tensor, scheme: Scheme) -> Tensor:
    """Turns an (out, in, k, k) kernel into (groups, planes of a group, in, out)."""
    spectrum = memory.empty((*scheme.shape.planes, *weight.shape[:2]), weight)
    for groups, planes in _analyse(_contiguous(weight.permute(0, 2, 3, 1)), scheme.taps):
        spectrum[groups].flatten(0, 1).copy_(planes)
    return spectrum.mT


def convolve(x: Tensor, spectrum: Tensor, scheme: Scheme, addends: Sequence[Tensor], result: Tensor) -> None:
    """result <- the convolution of x, plus the addends, which have its shape."""
    shape = scheme.shape
    for images in _chunks(x, result, shape):
        tiles = _gather(x[images], shape, shape.margin)
        mixed = (_mix(planes, spectrum[groups].flatten(0, 1)) for groups, planes in _analyse(tiles, scheme.analysis))
        tiles = _synthesise(mixed, scheme.synthesis, (len(tiles), *shape.tile, result.shape[3]))
        _scatter(tiles, [addend[images] for addend in addends], result[images])


def kernel_gradient(x: Tensor, gradient: Tensor, scheme: Scheme) -> Tensor:
    """The (out, in, k, k) gradient of the kernel, given the input of `convolve` and the gradient of its result."""
    shape, size = scheme.shape, scheme.shape.kernel_size
    total = memory.empty((gradient.shape[3], size, size, x.shape[3]), x).zero_()
    for images in _chunks(x, gradient, shape, _GRADIENT_TILES):
        of_input = _analyse(_gather(x[images], shape, shape.margin), scheme.analysis)
        of_gradient = _analyse(_gather(gradient[images], shape, (0, 0)), scheme.synthesis)
        products = (_mix(back.mT, planes) for (_, planes), (_, back) in zip(of_input, of_gradient, strict=True))
        total += _synthesise(products, scheme.taps, total.shape)
    return _contiguous(total.permute(0, 3, 1, 2))


def _chunks(x: Tensor, result: Tensor, shape: Shape, least: int = 1) -> Iterator[slice]:
    channels = max(x.shape[3], result.shape[3])
    size = images_at_once(shape, len(x), x.shape[1:3], channels, least) if in_blocks(x) else len(x)
    return (slice(start, start + size) for start in range(0, len(x), size))


def _gather(x: Tensor, shape: Shape, margin: tuple[int, int]) -> Tensor:
    """Cuts (B, H, W, C) into (tiles, rows, columns, C), with zeros past the edges."""
    batch, height, width, channels = x.shape
    (down, across), (rows, columns), (top, left) = tile_counts(shape, (height, width)), shape.tile, margin
    padded = (batch, down * rows + 2 * top, across * columns + 2 * left, channels)
    if x.shape != padded:
        x, inner = memory.empty(padded, x).zero_(), x
        x[:, top : top + height, left : left + width] = inner
    windows = x.unfold(1, rows + 2 * top, rows).unfold(2, columns + 2 * left, columns).movedim(3, 5)
    return _contiguous(windows).flatten(0, 2)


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


def _analyse(tiles: Tensor, transform: Transform) -> Iterator[tuple[slice, Tensor]]:
    """Yields some groups at a time, with their planes as (planes, tiles, C)."""
    count, channels = len(tiles), tiles.shape[3]
    lines = tiles if transform.rows is None else _apply(transform.rows, tiles.flatten(2))
    lines = lines.view(count, -1, transform.within.shape[1], channels)
    step = 1 if in_blocks(tiles) else lines.shape[1]
    planes = memory.empty((count * step, len(transform.within), channels), tiles)
    for start in range(0, lines.shape[1], step):
        _apply(transform.within, lines[:, start : start + step].flatten(0, 1), planes)
        yield slice(start, start + step), planes.view(count, -1, channels).transpose(0, 1)


def _mix(planes: Tensor, spectrum: Tensor) -> Tensor:
    out = memory.empty((*planes.shape[:2], spectrum.shape[2]), planes, None if in_blocks(planes) else (1, 0, 2))
    return torch.bmm(planes, spectrum, out=out)


def _synthesise(blocks: Iterator[Tensor], transform: Transform, shape: Sequence[int]) -> Tensor:
    """The transpose of `_analyse`: from its blocks of planes to tiles of this shape."""
    (rows, within), (count, *_, channels) = transform, shape
    groups, parts = (1, [within.T]) if rows is None else (len(rows) // 2, within.T.chunk(2))
    order = (1, 2, 0, 3, 4) if in_blocks(within) else None
    lines = memory.empty((count, groups, len(parts), len(parts[0]), channels), within, order)
    for planes, some in zip(blocks, lines.split(1 if in_blocks(within) else groups, 1), strict=True):
        stack = planes.transpose(0, 1).view(-1, len(within), channels)
        for index, part in enumerate(parts):
            _apply(part, stack, some[:, :, index].view(-1, len(part), channels))
    return (lines if rows is None else _apply(rows.T, lines.view(count, len(rows), -1))).view(shape)


def _contiguous(x: Tensor) -> Tensor:
    return x if x.is_contiguous() else memory.empty(x.shape, x).copy_(x)


def _apply(matrix: Tensor, stack: Tensor, out: Tensor | None = None) -> Tensor:
    out = memory.empty((len(stack), len(matrix), stack.shape[2]), stack) if out is None else out
    return torch.bmm(matrix.expand(len(stack), -1, -1), stack, out=out)
