"""Readers for the files that MNIST and CIFAR are published in."""

import gzip
import math
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from neurobust.data.images import check_limits
from neurobust.errors import InputError


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turns the many ways in which a damaged file fails into one message that names it."""
    try:
        yield
    except InputError:
        raise
    except MemoryError as error:
        raise InputError(f"{path} needs more memory than there is. {error}".strip()) from error
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except Exception as error:
        raise InputError(f"{path} is damaged or is not what its name says: {error}") from error


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    """An IDX array of bytes, gzipped if the name says so: labels in one dimension, or images in three."""
    with reading(path), gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        if file.read(4) != bytes([0, 0, 8, dimensions]):
            raise ValueError(f"it does not start like an IDX file of {dimensions}-dimensional bytes")
        shape = np.frombuffer(file.read(4 * dimensions), ">u4", dimensions).tolist()
        check_limits(path, (shape[0], 1, *(shape[1:] or (1, 1))))
        # Asking for one byte more reaches the end, where gzip keeps its checksum.
        return np.frombuffer(file.read(math.prod(shape) + 1), np.uint8).reshape(shape).copy()


class _Call:
    """What a pickle would have passed to one of NumPy's builders, and then to the result's `__setstate__`."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments, self.state = arguments, None

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def as_array(self) -> np.ndarray:
        if self.state is None:
            raw, dtype, shape, order = self.arguments
        else:
            _, shape, dtype, fortran, raw = self.state
            order = "F" if fortran else "C"
        raw = raw.encode("latin1") if isinstance(raw, str) else raw
        return np.frombuffer(raw, dtype.state[1] + dtype.arguments[0]).reshape(shape, order=order)


class _InertUnpickler(pickle.Unpickler):
    """Calls nothing that a file names. Even NumPy's builders are unsafe: they make object pointers of any bytes."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # how Python 3 writes bytes for Python 2
            return lambda text, _: text
        if module.partition(".")[0] == "numpy" and name in ("ndarray", "dtype", "_reconstruct", "_frombuffer"):
            return _Call
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def read_pickle(path: Path) -> dict[str, Any]:
    """One file of CIFAR's "python version": a dict of plain data and arrays of numbers."""
    with path.open("rb") as file:
        saved = _InertUnpickler(file, encoding="latin1").load()
    return {key: value.as_array() if isinstance(value, _Call) else value for key, value in saved.items()}
