"""Labelled images, in memory or still on disk."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from neurobust.data.images import as_float

_KEPT_BYTES = 2**26  # the most of a split that an evaluation keeps in memory, if it can be read in parts


def fixed_shuffle(count: int) -> Tensor:
    """The same permutation on every machine: NumPy promises never to change RandomState's stream."""
    return torch.from_numpy(np.random.RandomState(0).permutation(count))


class Split(Dataset[tuple[Tensor, Tensor]]):
    """NCHW images and int64 labels. Images are uint8 unless a user's file holds floats.

    Attributes:
        rows: Each image's index in its source.
        files: The name of each of the source's files, if it has one for each image.
    """

    def __init__(
        self, images: Tensor, labels: Tensor, rows: Tensor | None = None, files: Sequence[str] | None = None
    ) -> None:
        self.images, self.labels, self.files = images, labels, files
        self.rows = torch.arange(len(labels)) if rows is None else rows

    @property
    def image_shape(self) -> tuple[int, ...]:
        return tuple(self.images.shape[1:])

    @property
    def itemsize(self) -> int:
        return self.images.itemsize

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Any) -> tuple[Tensor, Tensor]:
        return as_float(self.images[index]), self.labels[index]

    def __getitems__(self, indices: list[int]) -> tuple[Tensor, Tensor]:
        return self[torch.tensor(indices).to(self.labels.device, non_blocking=True)]  # or the host waits for a GPU

    @property
    def streams(self) -> bool:
        """Whether indexing reads from disk each time, as the whole is too large to keep."""
        return False

    def subset(self, indices: Tensor | slice) -> "Split":
        return Split(self.images[indices], self.labels[indices], self.rows[indices], self.files)

    def shuffled(self) -> "Split":
        """Own data is often sorted by class, and an evaluation may take only the first so many images."""
        return self.subset(fixed_shuffle(len(self)))

    def sample(self, indices: Tensor | slice, shape: Sequence[int]) -> Tensor:
        """Those of these images that can be had in this shape, without their labels."""
        return self.images[indices]

    def relabelled(self, table: Tensor) -> "Split":
        """The same images, with `table[label]` for each label."""
        split = copy.copy(self)
        split.labels = table[self.labels]
        return split


class Source(Protocol):
    """Images on disk, each of `shape` and with `itemsize` bytes a value once it is read."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def itemsize(self) -> int: ...

    @property
    def seeks(self) -> bool:
        """Whether a few images can be read without all the others."""

    def read(self, rows: Tensor) -> Tensor:
        """These images, in this order. Refuses any that is damaged."""

    def sample(self, rows: Tensor, shape: Sequence[int]) -> Tensor:
        """Those of these images that can be had in this shape, with a warning of the rest."""


class LazySplit(Split):
    """Reads its pixels when they are first used. A subset reads only its own."""

    def __init__(
        self, source: Source, labels: Tensor, rows: Tensor | None = None, files: Sequence[str] | None = None
    ) -> None:
        self._source, self.labels, self.files = source, labels, files
        self.rows = torch.arange(len(labels)) if rows is None else rows

    @cached_property
    def images(self) -> Tensor:  # type: ignore[override]
        return self._source.read(self.rows)

    @property
    def image_shape(self) -> tuple[int, ...]:
        return self._source.shape

    @property
    def itemsize(self) -> int:
        return self._source.itemsize

    @property
    def streams(self) -> bool:
        if not self._source.seeks or "images" in vars(self):
            return False
        return len(self) * math.prod(self.image_shape) * self.itemsize > _KEPT_BYTES

    def __getitem__(self, index: Any) -> tuple[Tensor, Tensor]:
        if not self.streams:
            return super().__getitem__(index)
        rows = self.rows[index]
        return as_float(self._source.read(rows.flatten())).reshape(*rows.shape, *self.image_shape), self.labels[index]

    def subset(self, indices: Tensor | slice) -> Split:
        if "images" in vars(self):
            return super().subset(indices)
        return LazySplit(self._source, self.labels[indices], self.rows[indices], self.files)

    def sample(self, indices: Tensor | slice, shape: Sequence[int]) -> Tensor:
        return self._source.sample(self.rows[indices], shape)


@dataclass(frozen=True)
class Contents:
    """What a data source holds. At least one split is present.

    Attributes:
        unsplit: Nothing says that the images in `train` are for training; they are just all there are.
        unordered: The classes sort differently by number and as text, and nothing says which is meant.
        doubts: For "train" or "test", why it cannot be told which images these are.
        unlabelled: The folders or arrays that were passed over, since their images have no classes.
    """

    train: Split | None
    test: Split | None
    class_names: Sequence[str]
    unsplit: bool = False
    unordered: bool = False
    doubts: Mapping[str, str] = field(default_factory=dict)
    unlabelled: Sequence[str] = ()
