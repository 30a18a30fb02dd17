"""Labelled images in memory."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from neurobust.data.images import as_float


def fixed_shuffle(count: int) -> Tensor:
    """The same permutation on every machine: NumPy promises never to change RandomState's stream."""
    return torch.from_numpy(np.random.RandomState(0).permutation(count))


class Split(Dataset[tuple[Tensor, Tensor]]):
    """NCHW images and int64 labels. Images are uint8 unless a user's file holds floats."""

    def __init__(self, images: Tensor, labels: Tensor) -> None:
        self.images, self.labels = images, labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Any) -> tuple[Tensor, Tensor]:
        return as_float(self.images[index]), self.labels[index]

    def __getitems__(self, indices: list[int]) -> tuple[Tensor, Tensor]:
        return self[torch.tensor(indices)]

    def subset(self, indices: Tensor | slice) -> "Split":
        return Split(self.images[indices], self.labels[indices])

    def relabelled(self, table: Tensor) -> "Split":
        """The same images, with `table[label]` for each label."""
        split = copy.copy(self)
        split.labels = table[self.labels]
        return split


@dataclass(frozen=True)
class Contents:
    """What a data source holds. At least one split is present."""

    train: Split | None
    test: Split | None
    class_names: Sequence[str]
