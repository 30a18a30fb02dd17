"""Ways to convolve a tile of a feature map with few products. Each has the form

    y = synthesis @ ((analysis @ x) * (taps @ w))

The entries of `analysis @ x` are called planes. The matrices are computed in float64 and rounded once.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # and infinity; they round about as well as a direct convolution


class Shape(NamedTuple):
    """The output of one tile, and the margin that its input adds on each side, as (rows, columns)."""

    kernel_size: int
    tile: tuple[int, int]
    margin: tuple[int, int]

    @classmethod
    def of(cls, kernel_size: int, size: tuple[int, int], side: int) -> "Shape":
        """Tiles of at most `side` outputs a side. One that spans the map needs no margin, which would be all zeros."""
        if kernel_size == 3:
            return cls(3, (4, 4), (1, 1))
        rows, columns = (math.ceil(n / math.ceil(n / side)) for n in size)
        reach = kernel_size // 2
        return cls(kernel_size, (rows, columns), (reach * (rows < size[0]), reach * (columns < size[1])))

    @property
    def window(self) -> tuple[int, int]:
        return self.tile[0] + 2 * self.margin[0], self.tile[1] + 2 * self.margin[1]

    @property
    def planes(self) -> tuple[int, int]:
        """Groups of planes, and planes in each."""
        if self.kernel_size == 3:
            return 1, math.prod(self.window)
        rows, columns = (n + margin + self.kernel_size // 2 for n, margin in zip(self.tile, self.margin, strict=True))
        return math.ceil(rows / 2), 3 * columns


class Transform(NamedTuple):
    """From a tile's positions to planes.

    Attributes:
        rows: (groups x 2, height): each group's complex line, as two real ones. None if there is one group.
        within: (planes of a group, positions), over those two lines or else over the whole tile.
    """

    rows: Tensor | None
    within: Tensor


class Scheme(NamedTuple):
    """The transforms of the input, of the kernel and, transposed, of the output."""

    shape: Shape
    analysis: Transform
    taps: Transform
    synthesis: Transform


@lru_cache(maxsize=256)
def scheme(shape: Shape, mirrored: bool, dtype: torch.dtype, device: torch.device) -> Scheme:
    """Winograd's for 3 x 3 kernels, else Fourier's. Mirrored, it applies the flipped kernel from the same spectrum."""
    analysis, taps, synthesis = _winograd() if shape.kernel_size == 3 else _fourier(shape)

    def placed(transform: Transform) -> Transform:
        rows, within = (None if each is None else each.flip(-1) if mirrored else each for each in transform)
        assert within is not None
        rows = None if rows is None else rows.flatten(0, 1).to(device, dtype)
        return Transform(rows, within.flatten(1).contiguous().to(device, dtype))

    return Scheme(shape, placed(analysis), placed(taps), placed(synthesis))


def _fourier(shape: Shape) -> tuple[Transform, Transform, Transform]:
    """A DFT just long enough that nothing wraps round, with three real products for each complex one (Gauss).

    The row frequencies lie half a step off the usual ones. None is then real, so half of them say everything.
    """
    reach, groups, period = shape.kernel_size // 2, shape.planes[0], shape.planes[1] // 3

    def waves(axis: int, frequencies: Tensor) -> list[Tensor]:
        count, margin = shape.tile[axis], shape.margin[axis]
        positions = -_range(-margin, count + margin), _range(-reach, reach + 1), _range(0, count)
        return [torch.exp(2j * math.pi * frequencies[:, None] * each) for each in positions]

    def parts(z: Tensor) -> Tensor:
        return torch.stack([z.real, z.imag], 1)

    def tripled(z: Tensor, *factors: complex) -> Tensor:
        return torch.cat([factor * z for factor in factors])

    x_rows, w_rows, y_rows = waves(0, (_range(0, groups) + 0.5) / (2 * groups))
    x, w, y = waves(1, _range(0, period) / period)
    x, w, y = tripled(x, 1 - 1j, 1, -1j), tripled(w, 1, -1 - 1j, 1 - 1j), tripled(y, 1 + 1j, 1j, -1)
    down, across = groups**-0.5, period**-0.5  # shared between the way there and back, or float16 would overflow
    return (
        Transform(down * parts(x_rows), across * parts(x.conj())),
        Transform(parts(w_rows), parts(w.conj())),
        Transform(down * parts(y_rows.conj()), across * parts(y)),
    )


def _winograd() -> tuple[Transform, Transform, Transform]:
    """F(4 x 4, 3 x 3) of Lavin and Gray: the transpose of multiplying polynomials by their values at six points."""
    points = torch.tensor(_POINTS, dtype=torch.float64, device="cpu")

    def values(terms: int) -> Tensor:
        along = torch.cat([points[:, None] ** _range(0, terms), (_range(0, terms) == terms - 1)[None]])
        return torch.kron(along, along)

    return Transform(None, values(6).inverse().T), Transform(None, values(3)), Transform(None, values(4))


def _range(start: int, stop: int) -> Tensor:
    return torch.arange(start, stop, dtype=torch.float64, device="cpu")
