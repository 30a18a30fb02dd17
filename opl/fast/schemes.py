"""Ways to convolve a tile of a feature map with few products. Each has the form

    y = synthesis @ ((analysis @ x) * (taps @ w))

The entries of `analysis @ x` are called planes. Each scheme has an adjoint with the same taps, which gives the gradient
of the input. The matrices are computed in float64 and rounded once.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

Pair = tuple[int, int]  # rows, columns

_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)  # and infinity; they round about as well as a direct convolution
_COMPLEX_POINTS = (0, 1, -1, 1j, -1j)  # half precision holds their matrices exactly, and they magnify its rounding less

# Two outputs at stride 2 from five products. The outer taps are a 2-tap kernel, for which three do (Karatsuba).
_HALVING_TAPS = ((1, 0, 0), (1, 0, 1), (0, 0, 1), (0, 1, 0), (0, 1, 0))
_HALVING = (
    ((1, 0, -1, 0, 0), (0, 0, 1, 0, 0), (0, 0, -1, 0, 1), (0, 1, 0, 0, 0), (0, 0, 0, 1, 0)),
    ((1, 0), (1, 1), (0, 1), (1, 0), (0, 1)),
)
_HALVING_ADJOINT = (
    ((0, -1, 1), (0, 1, 0), (1, -1, 0), (1, 0, 0), (0, 1, 0)),
    ((0, 0, 0, 1), (0, 1, 0, 1), (0, 1, 0, 0), (1, 0, 0, 0), (0, 0, 1, 0)),
)


class Windows(NamedTuple):
    """Windows of one size, `step` apart. The first starts `margin` before the map."""

    size: Pair
    step: Pair
    margin: Pair = (0, 0)


class Tiling(NamedTuple):
    """What each tile reads and the size of what it writes. `planes` is the number of groups, and the planes in each."""

    kernel_size: int
    stride: int
    windows: Windows
    tile: Pair
    planes: Pair

    @classmethod
    def of(cls, kernel_size: int, stride: int, size: Pair, side: int, half: bool = False) -> "Tiling":
        """A 3 x 3 kernel has its own tiles, and may have stride 2. A larger one gets at most `side` outputs a side.

        In `half` precision, Winograd's scheme has complex points, and so more planes.
        """
        if kernel_size == 3:
            window, tile, each = (6, 4, 46 if half else 36) if stride == 1 else (5, 2, 25)
            return cls(3, stride, Windows((window, window), (4, 4), (1, 1)), (tile, tile), (1, each))
        reach, (rows, columns) = kernel_size // 2, (math.ceil(n / math.ceil(n / side)) for n in size)
        top, left = reach * (rows < size[0]), reach * (columns < size[1])  # round a whole map there are only zeros
        windows = Windows((rows + 2 * top, columns + 2 * left), (rows, columns), (top, left))
        planes = math.ceil((rows + top + reach) / 2), 3 * (columns + left + reach)
        return cls(kernel_size, 1, windows, (rows, columns), planes)

    def counts(self, output_size: Pair) -> Pair:
        """The tiles down and across a result."""
        return math.ceil(output_size[0] / self.tile[0]), math.ceil(output_size[1] / self.tile[1])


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

    tiling: Tiling
    analysis: Transform
    taps: Transform
    synthesis: Transform

    @property
    def dtype(self) -> torch.dtype:
        return self.taps.within.dtype


@lru_cache(maxsize=256)
def schemes(tiling: Tiling, dtype: torch.dtype, device: torch.device) -> tuple[Scheme, Scheme]:
    """The scheme of a convolution, and its adjoint."""

    def placed(tiling: Tiling, *transforms: Transform) -> Scheme:
        rows = (None if each.rows is None else each.rows.flatten(0, 1).to(device, dtype) for each in transforms)
        within = (each.within.flatten(1).contiguous().to(device, dtype) for each in transforms)
        return Scheme(tiling, *map(Transform, rows, within))

    if tiling.stride == 2:
        taps, doubling = _both_axes(_HALVING_TAPS), tiling._replace(windows=Windows((3, 3), (2, 2)), tile=(4, 4))
        there, back = ([_both_axes(matrix) for matrix in each] for each in (_HALVING, _HALVING_ADJOINT))
        return placed(tiling, there[0], taps, there[1]), placed(doubling, back[0], taps, back[1])
    analysis, taps, synthesis = _winograd(tiling) if tiling.kernel_size == 3 else _fourier(tiling)
    return placed(tiling, analysis, taps, synthesis), placed(tiling, _mirrored(analysis), taps, _mirrored(synthesis))


def _mirrored(transform: Transform) -> Transform:
    """Mirroring a tile before and after a convolution flips its kernel, as the adjoint does."""
    return Transform(None if transform.rows is None else transform.rows.flip(-1), transform.within.flip(-1))


def _fourier(tiling: Tiling) -> tuple[Transform, Transform, Transform]:
    """A DFT just long enough that nothing wraps round, with three real products for each complex one (Gauss).

    The row frequencies lie half a step off the usual ones. None is then real, so half of them say everything.
    """
    reach, groups, period = tiling.kernel_size // 2, tiling.planes[0], tiling.planes[1] // 3

    def waves(axis: int, frequencies: Tensor) -> list[Tensor]:
        count, margin = tiling.tile[axis], tiling.windows.margin[axis]
        positions = -_range(-margin, count + margin), _range(-reach, reach + 1), _range(0, count)
        return [torch.exp(2j * math.pi * frequencies[:, None] * each) for each in positions]

    def parts(z: Tensor) -> Tensor:
        return torch.stack([z.real, z.imag], 1)

    x_rows, w_rows, y_rows = waves(0, (_range(0, groups) + 0.5) / (2 * groups))
    x, w, y = _tripled(*waves(1, _range(0, period) / period))
    down, across = groups**-0.5, period**-0.5  # shared between the way there and back, or float16 would overflow
    return (
        Transform(down * parts(x_rows), across * parts(x.conj())),
        Transform(parts(w_rows), parts(w.conj())),
        Transform(down * parts(y_rows.conj()), across * parts(y)),
    )


def _tripled(*transforms: Tensor) -> list[Tensor]:
    """For complex planes of the input, kernel and output, three times as many whose real parts give their products."""
    factors = (1 - 1j, 1, -1j), (1, -1 - 1j, 1 - 1j), (1 + 1j, 1j, -1)
    return [torch.cat([factor * z for factor in each]) for z, each in zip(transforms, factors, strict=True)]


def _winograd(tiling: Tiling) -> tuple[Transform, ...]:
    """F(4 x 4, 3 x 3) of Lavin and Gray: the transpose of multiplying polynomials by their values at six points.

    Complex points give planes in conjugate pairs, and one of each pair says everything.
    """
    points = _POINTS if tiling.planes[1] == 36 else _COMPLEX_POINTS

    def values(terms: int) -> Tensor:
        rows = [*([point**power for power in range(terms)] for point in points), [0] * (terms - 1) + [1]]
        return torch.tensor(rows, dtype=torch.complex128, device="cpu")

    x, w, y = (torch.kron(each, each) for each in (values(6).inverse().T.contiguous(), values(3), values(4)))
    sides = [down.imag or across.imag for down in (*points, 0) for across in (*points, 0)]  # a conjugate's is opposite
    real, upper = (
        [plane for plane, side in enumerate(sides) if test(side)] for test in (lambda s: s == 0, lambda s: s > 0)
    )
    paired = _tripled(x[upper], w[upper], 2 * y[upper])
    return tuple(Transform(None, torch.cat([z[real], pairs]).real) for z, pairs in zip((x, w, y), paired, strict=True))


def _both_axes(matrix: tuple[tuple[int, ...], ...]) -> Transform:
    along = torch.tensor(matrix, dtype=torch.float64, device="cpu")
    return Transform(None, torch.kron(along, along))


def _range(start: int, stop: int) -> Tensor:
    return torch.arange(start, stop, dtype=torch.float64, device="cpu")
