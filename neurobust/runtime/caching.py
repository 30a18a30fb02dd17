"""Keeps a value computed from weights for as long as the weights stay the same."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

_T = TypeVar("_T")


@contextmanager
def constants_on(device: torch.device) -> Iterator[None]:
    """Makes tensors that any later call can use: outside inference mode and autocast, and with no gradient."""
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


class WeightCache(Generic[_T]):
    """Holds one value. Copies and pickles of the cache are empty."""

    def __init__(self) -> None:
        self._entry: tuple[Hashable, list[Tensor], _T] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return WeightCache, ()

    def get(self, weights: Sequence[Tensor], compute: Callable[[], _T], key: Hashable = None) -> _T:
        """The result of `compute`, run without gradients, for these weights and this key."""
        key = (key, *((weight.shape, weight.dtype, weight.device) for weight in weights))
        # Values are compared because writes through `.data`, as EMA code makes them, leave no other trace.
        entry = self._entry  # another thread may replace it
        if entry is None or entry[0] != key or not all(map(torch.equal, entry[1], weights)):
            entry = self._entry = None  # frees the old value first
            with constants_on(weights[0].device):
                entry = self._entry = (key, [weight.clone() for weight in weights], compute())
        return entry[2]
