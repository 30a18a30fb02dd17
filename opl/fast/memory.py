"""Reuses large blocks of CPU memory, as PyTorch's own allocator does on a GPU.

The C library returns a large block to the system when it is freed. Touching a new one then costs several times as much
as the arithmetic done on it.
"""

import math
import os
import threading
import weakref
from bisect import bisect
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

CHANNELS_LAST = (0, 2, 3, 1)

_SMALLEST = 2**18  # bytes; the C library reuses smaller blocks by itself
_SEGMENT = 2**30  # bytes of address space; a page takes memory only once it is touched
_ALIGNMENT = 64
_HEAP_BLOCK = 2**25 - 2**16


class _Segment:
    """A stretch of memory, and the (start, stop) of its free parts, in order."""

    def __init__(self, size: int) -> None:
        np.empty(_HEAP_BLOCK, np.uint8)  # once glibc has freed such a block, it keeps smaller ones for reuse
        raw = np.empty(size + _ALIGNMENT, np.uint8)
        self.bytes, self.free = raw[-raw.ctypes.data % _ALIGNMENT :][:size], [(0, size)]

    def take(self, size: int) -> int | None:
        """The lowest start at which `size` bytes fit, so that few pages are ever touched."""
        for index, (start, stop) in enumerate(self.free):
            if stop - start >= size:
                self.free[index : index + 1] = [(start + size, stop)] if stop - start > size else []
                return start
        return None

    def give_back(self, start: int, stop: int) -> None:
        index = bisect(self.free, (start, stop))
        if index < len(self.free) and self.free[index][0] == stop:
            stop = self.free.pop(index)[1]
        if index and self.free[index - 1][1] == start:
            index -= 1
            start = self.free.pop(index)[0]
        self.free.insert(index, (start, stop))

    @property
    def unused(self) -> bool:
        return self.free == [(0, len(self.bytes))]


class _Pool:
    """Lends parts of segments. A part comes back when the last tensor that uses it is freed."""

    def __init__(self) -> None:
        self.segments: list[_Segment] = []
        self._returned: deque[tuple[_Segment, int, int]] = deque()  # the garbage collector may append at any moment
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return claim, ()

    def lend(self, size: int) -> Tensor:
        rounded = size + -size % _ALIGNMENT
        with self._lock:
            self._collect()
            for segment in self.segments:
                if (start := segment.take(rounded)) is not None:
                    break
            else:
                segment, start = _Segment(max(rounded, _SEGMENT)), 0
                segment.take(rounded)
                self.segments = [*(each for each in self.segments if not each.unused), segment]
        loan = segment.bytes[start : start + size]
        weakref.finalize(loan, self._returned.append, (segment, start, start + rounded)).atexit = False
        return torch.from_numpy(loan)

    def release(self) -> None:
        with self._lock:
            self._collect()
            self.segments = [segment for segment in self.segments if not segment.unused]

    def _collect(self) -> None:
        while self._returned:
            segment, start, stop = self._returned.popleft()
            segment.give_back(start, stop)


_claimed: weakref.WeakValueDictionary[int, _Pool] = weakref.WeakValueDictionary()  # by process, as forks copy locks


def claim() -> object:
    """`empty` reuses memory for as long as anyone keeps what this returns, or a copy of it."""
    return _claimed.setdefault(os.getpid(), _Pool())


def empty(
    shape: Sequence[int], like: Tensor, order: Sequence[int] | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """An uninitialised tensor on the device of `like`, whose dimensions lie in memory in `order`, outermost first."""
    order, dtype = list(order or range(len(shape))), dtype or like.dtype
    strides = [math.prod(shape[inner] for inner in order[order.index(dim) + 1 :]) for dim in range(len(shape))]
    size = math.prod(shape) * dtype.itemsize
    if size < _SMALLEST or not like.is_cpu or (pool := _claimed.get(os.getpid())) is None:
        return like.new_empty_strided(shape, strides, dtype=dtype)
    # As the sole owner of its memory, a gradient is summed into in place.
    return pool.lend(size).view(dtype).as_strided(shape, strides).detach()


def release() -> None:
    """Gives back to the system the CPU memory that AKOrNs keep for reuse and are not using now."""
    for pool in _claimed.values():
        pool.release()
