"""Any torch Dataset, such as torchvision's, by its class path."""

import inspect
import pkgutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from neurobust.data.batches import files_of, pair_in, pixels_in, stacked
from neurobust.data.classes import class_name
from neurobust.data.images import check_limits
from neurobust.data.module import ImageData
from neurobust.data.pictures import Prepare
from neurobust.data.splits import Contents, LazySplit
from neurobust.errors import InputError
from neurobust.runtime.settings import at_least, record

_SPLITS: dict[str, dict[str, list[Any]]] = {
    "train": {"train": [True], "test": [False]},
    "split": {"train": ["train", "trainval"], "test": ["test", "val"]},
}


class TorchDataset(ImageData):
    """A Dataset of pictures and labels that takes its folder as the first argument.

    It imports what it names, so a checkpoint may build one only if it is trusted.

    Args:
        dataset: Its class, such as `torchvision.datasets.SVHN`.
        root: Where the data is.
        batch_size: Images in a batch, on each device.
        held_out: Training images set aside for validation, always the same ones. 0 trains on all.
        train_images: Train on only this many of the rest, always the same ones.
        size: Scale and centre-crop every picture to this square.
        arguments: Further ones for the class, such as `download`. Both splits are opened through its `train` or
            `split`. If these choose one, or it has neither, its images are test images.
    """

    def __init__(
        self,
        dataset: str,
        root: str | Path = "data",
        batch_size: int = 128,
        held_out: int | None = None,
        train_images: int | None = None,
        size: int | None = None,
        arguments: dict[str, Any] | None = None,
    ) -> None:
        shared: dict[str, Any] = {"root": root, "batch_size": batch_size, "held_out": held_out}
        record(self, {"dataset": dataset, **shared, "train_images": train_images, "size": size, "arguments": arguments})
        super().__init__(**shared, train_images=train_images)
        at_least(1, size=size)
        try:
            self._class = pkgutil.resolve_name(dataset)
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(f"{dataset} cannot be imported: {error}") from error
        if not (inspect.isclass(self._class) and issubclass(self._class, Dataset)):
            raise InputError(f"{dataset} is not a class of torch Dataset.")
        self.size, self.arguments = size, arguments or {}

    @property
    def title(self) -> str:
        return self._class.__name__

    def read(self) -> Contents:
        opened, errors = {}, []
        for role, choice in self._choices():
            try:
                if role not in opened:
                    opened[role] = self._class(str(self.root), **self.arguments, **choice)
            except (OSError, RuntimeError, ValueError, TypeError) as error:
                errors.append(error)
        if not opened:
            raise InputError(f"{self.title} cannot be read from {self.root}: {errors[0]}") from errors[0]
        splits = {role: self._split(dataset) for role, dataset in opened.items()}
        given = getattr(next(iter(opened.values())), "classes", ())
        names = [name[0] if isinstance(name, tuple) else name for name in given]
        count = 1 + max(int(split.labels.max()) for split in splits.values())
        return Contents(
            splits.get("train"),
            splits["test"].shuffled() if "test" in splits else None,
            [class_name(name) for name in (names if len(names) >= count else range(count))],
        )

    def _choices(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """For each role, the arguments that may open it."""
        parameters = inspect.signature(self._class).parameters
        key = next((key for key in _SPLITS if key in parameters), None)
        if key is None or key in self.arguments:
            return iter([("test", {})])
        return ((role, {key: value}) for role, values in _SPLITS[key].items() for value in values)

    def _split(self, dataset: Any) -> LazySplit:
        known = (getattr(dataset, name, None) for name in ("targets", "labels", "_labels"))
        labels = next((each for each in known if each is not None and len(each) == len(dataset)), None)
        if labels is None or getattr(dataset, "target_transform", None) is not None:
            labels = [pair_in(dataset[row])[1] for row in range(len(dataset))]
        try:
            classes = torch.tensor([int(label) for label in labels])
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"{self.title} must give one class for each image, not {labels[0]!r:.60}.") from error
        if not len(classes) or classes.min() < 0:
            raise InputError(f"{self.title} in {self.root} has no images, or some without a class.")
        source = _Items(dataset, self.size, None if self.size else self._prepare)
        return LazySplit(source, classes, files=files_of(dataset))


@dataclass(frozen=True)
class _Items:
    """A Dataset's images, as a `Source`."""

    dataset: Any
    size: int | None
    prepare: Prepare | None
    seeks = True

    @cached_property
    def _first(self) -> Tensor:
        return self._image(0)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._first.shape)

    @property
    def itemsize(self) -> int:
        return self._first.itemsize

    def read(self, rows: Tensor) -> Tensor:
        check_limits(type(self.dataset).__name__, (len(rows), *self.shape), self.itemsize)
        return stacked([self._first, *map(self._image, rows.tolist())])[1:]

    def sample(self, rows: Tensor, shape: Sequence[int]) -> Tensor:
        images = [image for image in map(self._image, rows.tolist()) if image.shape == tuple(shape)]
        return stacked(images) if images else torch.empty(0, *shape)

    def _image(self, row: int) -> Tensor:
        return pixels_in(pair_in(self.dataset[row])[0], self.prepare, self.size)
