"""Reads an `.npz` file of labelled images. Every header is checked before any array is read."""

import math
from pathlib import Path
from typing import NamedTuple
from zipfile import ZipFile

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

from neurobust.data.formats import reading
from neurobust.data.images import check_limits
from neurobust.data.splits import Split
from neurobust.errors import InputError

_MAX_CLASSES = 100_000
_MAX_NAME = 1000  # characters, of four bytes each


class _Header(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype


def read_npz(path: Path) -> tuple[dict[str, Split], list[str]]:
    """The splits that the file has, and its class names."""
    with reading(path), ZipFile(path) as archive:
        file = _File(path, archive)
        present = [name for name in ("train", "test") if {f"{name}_x", f"{name}_y"} & set(file.keys)]
        if not present or any(f"{name}_{part}" not in file.keys for name in present for part in "xy"):
            raise InputError(
                f"{path} needs train_x with train_y, or test_x with test_y. It holds: {', '.join(file.keys)}."
            )
        if len({file.image_shape(name) for name in present}) > 1:
            raise InputError(f"{path}: the images of train_x and test_x differ in shape.")
        names = file.class_names()
        labels = {name: file.labels(f"{name}_y") for name in present}
        count = 1 + max(int(each.max()) for each in labels.values())
        if names is not None and len(names) < count:
            raise InputError(f"{path} has {len(names)} class_names, but labels up to {count - 1}.")
        splits = {name: Split(file.images(f"{name}_x"), labels[name]) for name in present}
    return splits, names or [str(label) for label in range(count)]


class _File:
    def __init__(self, path: Path, archive: ZipFile) -> None:
        self.path, self.archive = path, archive
        self.keys = [name.removesuffix(".npy") for name in archive.namelist()]

    def image_shape(self, split: str) -> tuple[int, ...]:
        """The CHW of a split's images, if the headers of these and of their labels are in order."""
        key = f"{split}_x"
        (shape, dtype), labels = self._header(key), self._header(f"{split}_y")
        if len(shape) not in (3, 4) or min(shape) < 1:
            raise InputError(f"{self.path}: {key} has shape {shape}, not NHW, NHWC or NCHW with some images.")
        if len(shape) == 4 and shape[3] == shape[1]:
            raise InputError(f"{self.path}: the shape {shape} of {key} does not tell NCHW from NHWC.")
        if dtype.kind not in "biuf":
            raise self._bad_pixels(key, str(dtype))
        shape = _channels_first(np.broadcast_to(0, shape)).shape
        check_limits(f"{self.path}: {key}", shape, max(dtype.itemsize, 1 if dtype.kind in "iu" else 4))
        if not labels.shape or labels.shape[1:] not in ((), (1,)) or labels.dtype.kind not in "biuf":
            raise self._bad_labels(f"{split}_y")
        if labels.shape[0] != shape[0]:
            raise InputError(f"{self.path}: {key} has {shape[0]} images for {labels.shape[0]} labels.")
        return shape[1:]

    def images(self, key: str) -> Tensor:
        array = _channels_first(self._array(key))
        whole, low, high = array.dtype.kind in "iu", array.min(), array.max()
        if not (low >= 0 and high <= (255 if whole else 1)) or (whole and high == 1):
            raise self._bad_pixels(key, f"{array.dtype} from {low} to {high}")
        return torch.from_numpy(np.ascontiguousarray(array, np.uint8 if whole else np.float32))

    def labels(self, key: str) -> Tensor:
        array = self._array(key).ravel()
        if not np.isin(array, np.arange(_MAX_CLASSES)).all():
            raise self._bad_labels(key)
        return torch.from_numpy(array.astype(np.int64))

    def class_names(self) -> list[str] | None:
        if "class_names" not in self.keys:
            return None
        shape, dtype = self._header("class_names")
        if len(shape) != 1 or shape[0] > _MAX_CLASSES or dtype.kind not in "USiuf" or dtype.itemsize > 4 * _MAX_NAME:
            raise InputError(
                f"{self.path}: class_names must be a list of up to {_MAX_CLASSES:,} strings of up to {_MAX_NAME:,} "
                f"characters, not {dtype} of shape {shape}."
            )
        return [name.decode() if dtype.kind == "S" else str(name) for name in self._array("class_names")]

    def _header(self, key: str) -> _Header:
        with self.archive.open(f"{key}.npy") as member:
            read = npy.read_array_header_1_0 if npy.read_magic(member) == (1, 0) else npy.read_array_header_2_0
            shape, _, dtype = read(member)
        return _Header(shape, dtype)

    def _array(self, key: str) -> np.ndarray:
        shape, dtype = self._header(key)
        if math.prod(shape) * dtype.itemsize > self.archive.getinfo(f"{key}.npy").file_size:
            raise ValueError(f"{key} is too short for its shape, {shape}")
        with self.archive.open(f"{key}.npy") as member:
            return npy.read_array(member, allow_pickle=False)

    def _bad_pixels(self, key: str, found: str) -> InputError:
        return InputError(
            f"{self.path}: {key} is {found}. Save pixels as integers from 0 to 255, or as floats from 0 to 1."
        )

    def _bad_labels(self, key: str) -> InputError:
        return InputError(f"{self.path}: {key} must hold one whole number an image, from 0 to {_MAX_CLASSES - 1}.")


def _channels_first(array: np.ndarray) -> np.ndarray:
    """A view as NCHW. The channels are the shorter end."""
    if array.ndim == 3:
        return array[:, None]
    return array.transpose(0, 3, 1, 2) if array.shape[3] < array.shape[1] else array
