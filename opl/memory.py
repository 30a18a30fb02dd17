"""Reuses large blocks of CPU memory, as PyTorch's own allocator does on a GPU.

The C library returns a large block to the system when it is freed. Touching a new one then costs several times as much
as the arithmetic done on it.
"""

import math
import threading
import weakref
from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

CHANNELS_LAST = (0, 2, 3, 1)

_SMALLEST = 2**18  # bytes; the C library reuses smaller blocks by itself
_SLACK = 1.25  # the pool holds at most this multiple of the most that was ever in use
_ALIGNMENT = 64


class _Pool:
    """Blocks whose sizes are powers of two. A block comes back when the last tensor that uses it is freed."""

    def __init__(self) -> None:
        self._returned: deque[np.ndarray] = deque()  # the garbage collector may append at any moment
        self._idle: list[np.ndarray] = []
        self._in_use = self._most_in_use = 0
        self._lock = threading.Lock()

    def lend(self, size: int) -> torch.UntypedStorage:
        capacity = 1 << (size - 1).bit_length()
        with self._lock:
            self._collect()
            self._in_use += capacity
            self._most_in_use = max(self._most_in_use, self._in_use)
            latest = next((i for i in reversed(range(len(self._idle))) if len(self._idle[i]) == capacity), None)
            block = self._new(capacity) if latest is None else self._idle.pop(latest)
        loan = block[:size]
        weakref.finalize(loan, self._returned.append, block).atexit = False
        return torch.from_numpy(loan).untyped_storage()

    def release(self) -> None:
        if self._lock.acquire(blocking=False):  # else a model is at work, perhaps the one that the collector paused
            try:
                self._collect()
                self._idle.clear()
                self._most_in_use = self._in_use
            finally:
                self._lock.release()

    def _collect(self) -> None:
        while self._returned:
            self._idle.append(self._returned.popleft())
            self._in_use -= len(self._idle[-1])

    def _new(self, capacity: int) -> np.ndarray:
        while self._in_use + sum(map(len, self._idle)) > _SLACK * self._most_in_use:
            del self._idle[0]
        raw = np.empty(capacity + _ALIGNMENT, np.uint8)
        return raw[-raw.ctypes.data % _ALIGNMENT :][:capacity]


_POOL = _Pool()


def empty(
    shape: Sequence[int], like: Tensor, order: Sequence[int] | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """An uninitialised tensor on the device of `like`, whose dimensions lie in memory in `order`, outermost first."""
    order, dtype = list(order or range(len(shape))), dtype or like.dtype
    strides = [math.prod(shape[inner] for inner in order[order.index(dim) + 1 :]) for dim in range(len(shape))]
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST or not like.is_cpu:
        return like.new_empty_strided(shape, strides, dtype=dtype)
    return like.new_empty(0, dtype=dtype).set_(_POOL.lend(size), 0, shape, strides)


def release() -> None:
    """Gives the blocks that are not in use back to the system."""
    _POOL.release()
