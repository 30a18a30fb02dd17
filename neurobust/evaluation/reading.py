"""Takes labelled images from arrays, a Dataset, a DataLoader or any other iterable, a batch at a time."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate

from neurobust.data.batches import collated, files_of, unpacked
from neurobust.data.classes import are_numbers, listed, positions
from neurobust.data.images import check_limits
from neurobust.data.splits import Split, fixed_shuffle
from neurobust.data.store import Images, ImageStore, images_at_once
from neurobust.errors import InputError
from neurobust.inspection.context import checked_images, checked_labels
from neurobust.stock.libraries import Classes, Declared

_FIRST = 128  # images that are read before the rest, for a look at the model and its speed


class Sample(NamedTuple):
    """Images under test.

    Attributes:
        places: Where each stands among all that were given.
        indices: Each one's index in its source, and `sources` its file name, if it has one.
    """

    images: Images
    labels: Tensor
    places: Tensor
    indices: list[int]
    sources: list[str | None]


class Reader:
    """Of data that can be indexed, it reads only the first few images until it is asked for more.

    Args:
        stock: A stock model's own scaling of pictures, and its classes, to which those of a data set are matched.

    Attributes:
        first: Some images and their labels.
        count: How many there are in all.
        seconds: What reading one more takes.
    """

    def __init__(self, given: Any, labels: Any, stock: Declared | None = None) -> None:
        self._prepare, self.seconds = stock.prepare if stock else None, 0.0
        self._relabelled: dict[int, int] = {}
        self._loader: DataLoader[Any] | None = None
        self._dataset: Any = None
        self._rows: list[int] | None = None
        if isinstance(given, Tensor | np.ndarray | ImageStore):
            if labels is None:
                raise InputError("labels must be given with an array of images.")
            images = given if isinstance(given, ImageStore) else checked_images(given)
            self.first: tuple[Images, Tensor] = images, checked_labels(labels, len(images))
        elif labels is not None or isinstance(given, str | PathLike | Mapping) or not _has_items(given):
            raise InputError(
                f"images must be a tensor or an array with labels, not a {type(given).__name__}; or a Dataset or "
                "DataLoader of images and labels, with every later argument given by name."
            )
        else:
            self._open(given, stock.classes if stock else None)
        self.count = len(self.first[1] if self._rows is None else self._rows)

    def _open(self, given: Any, classes: Classes | None) -> None:
        dataset: Any = given.dataset if isinstance(given, DataLoader) else given
        self._relabelled = {} if classes is None else _labels_in_model(dataset, classes)
        indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        if type(given) is DataLoader and given.batch_sampler is not None and not isinstance(dataset, IterableDataset):
            self._loader, self._rows = given, [row for batch in given.batch_sampler for row in batch]
        elif indexed and not isinstance(given, DataLoader | IterableDataset | list | tuple):
            self._rows = list(range(len(dataset)))
        else:
            self.first = self._stored(unpacked(batch, self._prepare) for batch in given)
            return
        self._dataset, start = dataset, time.perf_counter()
        one, _ = self._stored(self._batches(self._rows[:1], 1, workers=False))
        self._at_once = images_at_once(one.shape[1:])
        self.first = self._stored(self._batches(self._rows[: min(_FIRST, 2 * self._at_once)], 16, workers=False))
        check_limits("The images", (len(self._rows), *one.shape[1:]), itemsize=0)
        workers = max(getattr(self._loader, "num_workers", 1), 1)
        self.seconds = (time.perf_counter() - start) / (len(self.first[1]) + 1) / workers

    def read(self, count: int, each_batch: Callable[[], object] = lambda: None) -> Sample:
        """All the images, or so many of them, picked at random and always the same."""
        places = torch.arange(count) if count == self.count else fixed_shuffle(self.count)[:count].sort().values
        images, labels = self.first
        if self._rows is None:
            if count < self.count:
                images, labels = (
                    self._stored((images[part], labels[part]) for part in places.split(16))[0],
                    labels[places],
                )
            return Sample(images, labels, places, places.tolist(), [None] * count)
        rows = [self._rows[place] for place in places.tolist()]
        if not len(labels) == count == self.count:
            images, labels = self._stored(self._batches(rows, self._at_once), each_batch)
        if len(labels) != count:
            raise InputError(f"The loader's collate_fn gave {len(labels)} images for {count} items.")
        return Sample(images, labels, places, *_origins(self._dataset, rows))

    def _batches(self, rows: list[Any], size: int, workers: bool = True) -> Iterator[tuple[Tensor, Any]]:
        loader = self._loader
        collate: Any = partial(collated, prepare=self._prepare)
        batches = [rows[start : start + size] for start in range(0, len(rows), size)]
        if loader is not None and loader.collate_fn is not default_collate:
            collate = loader.collate_fn
        elif isinstance(self._dataset, Split):
            return (self._dataset[torch.tensor(batch)] for batch in batches)
        names = ("num_workers", "worker_init_fn", "multiprocessing_context") if loader is not None and workers else ()
        settings = {name: getattr(loader, name) for name in names}
        again: DataLoader[Any] = DataLoader(self._dataset, batch_sampler=batches, collate_fn=collate, **settings)
        return (unpacked(batch, self._prepare) for batch in again)

    def _stored(
        self, batches: Iterable[tuple[Tensor, Any]], each_batch: Callable[[], object] = lambda: None
    ) -> tuple[ImageStore, Tensor]:
        store, labels = None, list[int]()
        for images, classes in batches:
            images = checked_images(images)
            store = ImageStore(images.shape[1:]) if store is None else store
            store.append(images)
            labels += checked_labels(classes, len(images)).tolist()
            each_batch()
        if store is None:
            raise InputError("There are no images: the data set or loader is empty.")
        return store, torch.tensor([self._relabelled.get(label, label) for label in labels])


def _has_items(given: Any) -> bool:
    return hasattr(given, "__iter__") or hasattr(given, "__getitem__")


def _origins(dataset: Any, rows: Sequence[int]) -> tuple[list[int], list[str | None]]:
    """Looks through a `Subset`. File names are those of our splits and of torchvision's folders."""
    if isinstance(dataset, Subset):
        return _origins(dataset.dataset, [int(dataset.indices[row]) for row in rows])
    ours = isinstance(dataset, Split)
    indices = dataset.rows[list(rows)].tolist() if ours else [int(row) for row in rows]
    files = dataset.files if ours else files_of(dataset)
    return indices, [files[index] if files else None for index in indices]


def _labels_in_model(dataset: Any, classes: Classes) -> dict[int, int]:
    """For a data set that names its classes as torchvision's do. One with labels of its own making is left alone."""
    if isinstance(dataset, Subset):
        return _labels_in_model(dataset.dataset, classes)
    own = [str(name[0] if isinstance(name, tuple) else name) for name in getattr(dataset, "classes", ())]
    plain = set(getattr(dataset, "class_to_idx", {}).values()) <= set(range(len(own)))
    if not own or not plain or getattr(dataset, "target_transform", None) is not None:
        return {}
    unnamed = are_numbers([name.removeprefix("LABEL_") for name in classes.names])
    if unnamed and len(own) == len(classes.names):  # it learned such a data set's labels, in which 10 comes before 2
        return {}
    found = positions(own, classes.names, classes.synonyms)
    if len(found) == len(own):
        return {label: found[name] for label, name in enumerate(own)}
    if len(own) == len(classes.names):
        return {}
    raise InputError(
        f"The data has classes that the model lacks: {listed(name for name in own if name not in found)}. "
        f"The model's classes are {listed(classes.names)}."
    )
