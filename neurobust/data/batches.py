"""Finds the images and the labels in what other people's data sets and loaders yield."""

from collections.abc import Mapping, Sequence
from numbers import Real
from os import PathLike
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from neurobust.data.images import as_float
from neurobust.data.pictures import Prepare, pixels_of
from neurobust.errors import InputError

_IMAGE_KEYS = ("pixel_values", "image", "images", "img", "input", "inputs", "x")
_LABEL_KEYS = ("label", "labels", "target", "targets", "class", "fine_label", "y")


def pair_in(item: Any) -> tuple[Any, Any]:
    """The first two entries of a tuple or list, or those of a dict with the usual names."""
    if isinstance(item, Mapping):
        found = [next((key for key in keys if key in item), None) for keys in (_IMAGE_KEYS, _LABEL_KEYS)]
        if None in found:
            raise InputError(f"A batch needs the keys 'image' and 'label', or the like. It has: {list(item)}.")
        return item[found[0]], item[found[1]]
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise InputError(f"The data must give batches of (images, labels), not {type(item).__name__}.")
    return item[0], item[1]


def files_of(dataset: Any) -> list[str] | None:
    """The file of each image, if the data set lists them as torchvision's folders do."""
    match getattr(dataset, "samples", None):
        case [(str() | PathLike(), _), *_] as samples if len(samples) == len(dataset):
            return [str(path) for path, _ in samples]
    return None


def sampler_of(loader: Any) -> Any:
    """What orders a loader's items, or None."""
    return getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))


def check_order(loader: Any, targets: Any) -> None:
    """Refuses a target for each image where nobody can know which image would get which."""
    shuffles = isinstance(sampler_of(loader), RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
    if shuffles and hasattr(targets, "__len__") and not _is_one_label(targets):
        raise InputError("targets has a class for each image, but the loader shuffles them. Give it shuffle=False.")


def pixels_in(image: Any, prepare: Prepare | None = None, size: int | None = None) -> Tensor:
    """One picture, or any array, as a tensor. `prepare` and `size` apply to a picture."""
    if isinstance(image, Image.Image):
        grey = Image.getmodebase(image.mode) == "L" and image.mode != "P"
        return torch.from_numpy(pixels_of(image, "A picture", grey, (size, size) if size else None, prepare))
    if not isinstance(image, Tensor | np.ndarray):
        raise InputError(f"An image must be a tensor, an array or a PIL picture, not a {type(image).__name__}.")
    return torch.as_tensor(np.array(image) if isinstance(image, np.ndarray) else image)


def stacked(images: Sequence[Tensor]) -> Tensor:
    if len(shapes := {tuple(image.shape) for image in images}) > 1:
        raise InputError(
            f"The images differ in shape: {min(shapes)} and {max(shapes)}. "
            "Scale and crop them to one, as --data.size does."
        )
    return torch.stack(list(images))


def collated(items: Sequence[Any], prepare: Prepare | None = None) -> tuple[Any, Any]:
    """Single items as a batch."""
    images, labels = zip(*map(pair_in, items), strict=True)
    return stacked([pixels_in(image, prepare) for image in images]), _as_batch(labels)


def _as_batch(labels: Sequence[Any]) -> Any:
    return torch.stack(list(labels)) if isinstance(labels[0], Tensor) else np.array(labels)


def unpacked(batch: Any, prepare: Prepare | None = None) -> tuple[Tensor, Any]:
    """The images and labels of a batch, of a list of items, or of one item. 8-bit pixels become floats in [0, 1]."""
    if isinstance(batch, list) and batch and all(_is_item(each) for each in batch):
        batch = collated(batch, prepare)
    images, labels = pair_in(batch)
    if isinstance(images, tuple | list):
        images = stacked([pixels_in(image, prepare) for image in images])
    elif (images := pixels_in(images, prepare)).ndim == 3 and _is_one_label(labels):
        images, labels = images[None], _as_batch([labels])
    return as_float(images) if images.dtype == torch.uint8 else images, labels


def _is_one_label(value: Any) -> bool:
    return isinstance(value, Real) or getattr(value, "ndim", None) == 0


def _is_item(entry: Any) -> bool:
    """Whether it holds one image with its label, and is not one half of a batch."""
    if isinstance(entry, tuple | list) and len(entry) >= 2:
        return (
            isinstance(entry[0], Image.Image | Tensor | np.ndarray)
            and _is_one_label(entry[1])
            and not _is_one_label(entry[0])
        )
    return isinstance(entry, Mapping)
