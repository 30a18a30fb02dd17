"""How far the budget can move the values inside a model."""

from torch import Tensor


class Effects:
    """For each channel at each place in a pass, the root mean square difference between two batches.

    The places are told apart by the order in which a pass asks about them.
    """

    def __init__(self) -> None:
        self.seen: list[Tensor] | None = None  # while it measures, the values at each place so far
        self._sizes: list[Tensor] = []
        self._count = 0

    def begin_pass(self) -> None:
        self._count = 0

    def compare(self, earlier: list[Tensor], later: list[Tensor]) -> None:
        """Ends the measuring, with what was `seen` in two passes."""
        self._sizes, self.seen = list(map(_difference, earlier, later)), None

    def on(self, x: Tensor) -> Tensor | None:
        """The effect at the next place, where these are the values. None at a place that was not measured."""
        number, self._count = self._count, self._count + 1
        if self.seen is not None:
            self.seen.append(x.detach().clone())
        return self._sizes[number] if number < len(self._sizes) and _broadcasts(self._sizes[number], x) else None


def spread(values: Tensor, dim: int | None = None) -> Tensor:
    """The root mean square of the values, or of their distance from the mean along an axis."""
    values = values.detach().nan_to_num(0, 0, 0)
    return (values if dim is None else values - values.mean(dim, keepdim=True)).square().mean().sqrt().clamp_min(1e-12)


def _difference(a: Tensor, b: Tensor) -> Tensor:
    a, b = a.float(), b.float()
    squares = (a - b).square() if a.shape == b.shape else a.var().expand(a.shape) / 100
    axes = [axis for axis in range(a.ndim) if axis != (1 if a.ndim == 4 else a.ndim - 1)]
    return (squares.mean(axes, keepdim=True) if axes else squares.mean()).sqrt() + 1e-12


def _broadcasts(size: Tensor, x: Tensor) -> bool:
    return size.ndim in (0, x.ndim) and all(a in (1, b) for a, b in zip(size.shape, x.shape, strict=False))
