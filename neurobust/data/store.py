"""Images that need not fit in memory."""

import math
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neurobust.data.images import as_float
from neurobust.errors import InputError

_IN_MEMORY = 2**24  # bytes of a store; beyond this, all of it moves to a file
_PIECE = 2**24  # bytes of float images that are handled at a time


class ImageStore:
    """Float NCHW images in a temporary file, which goes when the store or the process does.

    Indexing by a number, a slice or a tensor reads those images into a tensor, and assigning to an index writes them.
    An image takes 8 bits a value where that is exact. The file is not mapped, as its pages would count as memory.

    Args:
        base: Gives the images that have not been written.
    """

    dtype = torch.float32

    def __init__(self, image_shape: Sequence[int], base: "Images | None" = None) -> None:
        self._image_shape, self._base = tuple(image_shape), base
        # Of each image: where it lies, the bytes of one value (0 if it is the base's), and the most that fit there.
        self._places = [(0, 0, 0)] * (0 if base is None else len(base))
        self._file, self._end = tempfile.SpooledTemporaryFile(_IN_MEMORY), 0  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    @classmethod
    def over(cls, base: "Images") -> "ImageStore":
        """A copy that stores only the images that are changed."""
        return cls(base.shape[1:], base)

    @property
    def shape(self) -> torch.Size:
        return torch.Size((len(self), *self._image_shape))

    def __len__(self) -> int:
        return len(self._places)

    def __repr__(self) -> str:
        return f"ImageStore of shape {tuple(self.shape)}"

    def numpy(self) -> np.ndarray:
        """All the images at once."""
        return self[:].numpy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __getitem__(self, index: Any) -> Tensor:
        rows = torch.arange(len(self))[index]
        images, inherited = torch.empty(rows.numel(), *self._image_shape, dtype=self.dtype), []
        for number, row in enumerate(rows.flatten().tolist()):
            offset, itemsize, _ = self._places[row]
            if itemsize:
                self._file.seek(offset)
                raw = self._file.read(itemsize * images[number].numel())
                values = torch.frombuffer(bytearray(raw), dtype=torch.uint8 if itemsize == 1 else self.dtype)
                images[number] = as_float(values).view(self._image_shape)
            else:
                inherited.append(number)
        if inherited and self._base is not None:
            images[inherited] = self._base[rows.flatten()[inherited]]
        return images.reshape(*rows.shape, *self._image_shape)

    def __setitem__(self, index: Any, images: Tensor) -> None:
        rows = torch.arange(len(self))[index].flatten().tolist()
        for row, image in zip(rows, images.reshape(-1, *self._image_shape), strict=True):
            self._write(row, image)

    def append(self, images: Tensor) -> None:
        if images.shape[1:] != self._image_shape:
            shapes = f"{self._image_shape} and {tuple(images.shape[1:])}"
            raise InputError(f"The images differ in shape: {shapes}. Scale and crop them to one.")
        for image in images:
            self._places.append((0, 0, 0))
            self._write(len(self) - 1, image)

    def _write(self, row: int, image: Tensor) -> None:
        levels = (255 * image).round().to(torch.uint8)
        values = levels if torch.equal(as_float(levels), image) else image
        offset, _, room = self._places[row]
        if room < values.itemsize:
            offset, room, self._end = self._end, values.itemsize, self._end + values.nbytes
        self._file.seek(offset)
        self._file.write(values.contiguous().numpy().data)
        self._places[row] = offset, values.itemsize, room


Images = Tensor | ImageStore


def images_at_once(image_shape: Sequence[int]) -> int:
    """How many images of this shape to hold at a time."""
    return max(_PIECE // (4 * math.prod(image_shape)), 1)


def pieces(images: Images) -> Iterator[Tensor]:
    """All the images in order, a few at a time."""
    count = images_at_once(images.shape[1:])
    return (images[start : start + count] for start in range(0, len(images), count))
