"""One array in an `.npz` file, read whole or only in some rows."""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO
from zipfile import ZipFile

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

from neurobust.data.formats import reading
from neurobust.data.images import MAX_BYTES, check_limits
from neurobust.errors import InputError

_CHUNK = 2**24  # bytes


@dataclass(frozen=True)
class Member:
    """What an array's header says."""

    path: Path
    key: str
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype
    offset: int

    @classmethod
    def all_in(cls, path: Path) -> dict[str, "Member"]:
        members = {}
        with reading(path), ZipFile(path) as archive:
            for key in (name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")):
                with archive.open(f"{key}.npy") as file:
                    read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
                    members[key] = cls(path, key, *read(file), file.tell())
        return members

    def __str__(self) -> str:
        return f"{self.path}: {self.key}"

    def whole(self) -> np.ndarray:
        if math.prod(self.shape) * self.dtype.itemsize > MAX_BYTES:
            raise InputError(f"{self} must be read whole, and passes the limit of {MAX_BYTES // 2**30} GiB.")
        with self._open() as file:
            return npy.read_array(file, allow_pickle=False)

    def chunks(self) -> Iterator[np.ndarray]:
        """Its rows, a few at a time."""
        if self.fortran_order:  # no row lies in one piece
            yield self.whole()
            return
        row = math.prod(self.shape[1:]) * self.dtype.itemsize
        count = max(1, _CHUNK // row)
        with self._open() as file:
            file.read(self.offset)
            for start in range(0, self.shape[0], count):
                raw = file.read(row * min(count, self.shape[0] - start))
                yield np.frombuffer(raw, self.dtype).reshape(-1, *self.shape[1:])

    @contextmanager
    def _open(self) -> Iterator[IO[bytes]]:
        with reading(self.path), ZipFile(self.path) as archive, archive.open(f"{self.key}.npy") as file:
            if self.offset + math.prod(self.shape) * self.dtype.itemsize > archive.getinfo(file.name).file_size:
                raise ValueError(f"{self.key} is too short for its shape, {self.shape}")
            yield file


class ImageArray:
    """An array of images, as a `Source`."""

    seeks = False  # it may be compressed, and its range is judged on all of it

    def __init__(self, member: Member) -> None:
        self._member, shape = member, member.shape
        if member.dtype.kind not in "biuf":
            raise self._bad_pixels(str(member.dtype))
        if len(shape) not in (3, 4) or min(shape) < 1:
            raise InputError(f"{member} has shape {shape}, not NHW, NHWC or NCHW with some images.")
        if len(shape) == 4 and shape[3] == shape[1]:
            raise InputError(f"{member.path}: the shape {shape} of {member.key} does not tell NCHW from NHWC.")
        count, *each = _channels_first(np.broadcast_to(0, shape)).shape
        self.shape, self.itemsize = tuple(each), 1 if member.dtype.kind in "iu" else 4
        check_limits(member, (count, *each), itemsize=0)  # bytes count only for the rows that are read

    def read(self, rows: Tensor) -> Tensor:
        check_limits(self._member, (len(rows), *self.shape), self.itemsize)
        integers = self.itemsize == 1
        images = np.empty((len(rows), *self.shape), np.uint8 if integers else np.float32)
        wanted, places = (each.numpy() for each in rows.sort())
        start, extremes, whole = 0, [], True
        for chunk in self._member.chunks():
            among = slice(*np.searchsorted(wanted, [start, start + len(chunk)]))
            images[places[among]] = _channels_first(chunk[wanted[among] - start])
            extremes += [chunk.min(), chunk.max()]
            whole = whole and (integers or bool((chunk % 1 == 0).all()))
            start += len(chunk)
        low, high = np.min(extremes), np.max(extremes)
        if not (low >= 0 and high <= (255 if whole else 1)) or (integers and high == 1):
            raise self._bad_pixels(f"{self._member.dtype} from {low} to {high}")
        return torch.from_numpy(images.astype(np.uint8, copy=False) if high > 1 else images)

    def sample(self, rows: Tensor, shape: Sequence[int]) -> Tensor:
        try:
            return self.read(rows)
        except InputError as error:
            warnings.warn(f"The training images are left out of the pool. {error}", stacklevel=1)
            return torch.empty(0, *shape)

    def _bad_pixels(self, found: str) -> InputError:
        return InputError(
            f"{self._member} is {found}. Save pixels as integers from 0 to 255, or as floats from 0 to 1."
        )


def _channels_first(array: np.ndarray) -> np.ndarray:
    """A view as NCHW. The channels are the shorter end."""
    if array.ndim == 3:
        return array[:, None]
    return array.transpose(0, 3, 1, 2) if array.shape[3] < array.shape[1] else array
