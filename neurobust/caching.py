"""Keeps a value computed from weights for as long as the weights stay the same."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

_T = TypeVar("_T")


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
        if self._entry is None or self._entry[0] != key or not all(map(torch.equal, self._entry[1], weights)):
            self._entry = None  # frees the old value first
            with torch.inference_mode(False), torch.no_grad(), torch.autocast(weights[0].device.type, enabled=False):
                self._entry = (key, [weight.clone() for weight in weights], compute())
        return self._entry[2]
