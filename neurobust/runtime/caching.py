"""Keeps a value computed from weights for as long as the weights stay the same."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

_rest: ContextVar[object] = ContextVar("rest", default=None)


@contextmanager
def constants_on(device: torch.device) -> Iterator[None]:
    """Makes tensors that any later call can use: outside inference mode and autocast, and with no gradient."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


@contextmanager
def weights_at_rest() -> Iterator[None]:
    """Nothing writes to a frozen weight through `.data` in the block, so a GPU need compare each only once."""
    token = _rest.set(object())
    try:
        yield
    finally:
        _rest.reset(token)


class WeightCache[T]:
    """Holds one value. Copies and pickles of the cache are empty."""

    def __init__(self) -> None:
        self._entry: tuple[Hashable, list[Tensor], T] | None = None
        self._first_seen: tuple[object, list[tuple[int, int]]] = (None, [])

    def __reduce__(self) -> tuple[Any, ...]:
        return WeightCache, ()

    def get(self, weights: Sequence[Tensor], compute: Callable[[], T], key: Hashable = None) -> T:
        """The result of `compute`, run without gradients, for these weights and this key."""
        key = (key, *((weight.shape, weight.dtype, weight.device) for weight in weights))
        # Values are compared because writes through `.data`, as EMA code makes them, leave no other trace.
        entry, untouched = self._entry, self._untouched(weights)  # another thread may replace the entry
        if entry is None or entry[0] != key or not (untouched or all(map(torch.equal, entry[1], _joined(weights)))):
            entry = self._entry = None  # frees the old value first
            with constants_on(weights[0].device):
                entry = self._entry = (key, [part.clone() for part in _joined(weights)], compute())
        return entry[2]

    def _untouched(self, weights: Sequence[Tensor]) -> bool:
        """Whether these weights on a GPU have been seen before in the present rest, and never written to since."""
        rest = _rest.get()
        if rest is None or any(each.is_cpu or each.requires_grad or each.is_inference() for each in weights):
            return False
        marks = [(id(weight), weight._version) for weight in weights]
        if self._first_seen[0] is not rest:
            self._first_seen = rest, marks
            return False
        return self._first_seen[1] == marks


def _joined(weights: Sequence[Tensor]) -> Sequence[Tensor]:
    """On a GPU they become one tensor, since the host waits for each comparison."""
    return weights if weights[0].is_cpu else [torch.cat([weight.detach().flatten() for weight in weights])]
