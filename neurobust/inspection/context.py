"""Checks a model and its images, and sets them up for attack."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from neurobust.data.images import check_limits
from neurobust.errors import InputError
from neurobust.inspection.frozen import frozen_eval
from neurobust.inspection.target import Target
from neurobust.runtime.devices import attack_modes, device_of
from neurobust.runtime.jobs import Work
from neurobust.runtime.seeds import derive_seed, seeded
from neurobust.runtime.settings import at_least, require
from neurobust.threats import Threat

Array = Tensor | np.ndarray


@dataclass(frozen=True)
class Context:
    """Everything an attack may use. Images stay on the CPU, and go to the model's device a batch at a time.

    Attributes:
        pool: Unlabelled images like those under test: uint8, or floats in [0, 1].
        focus: The images that the attack being prepared will run on.
    """

    target: Target
    threat: Threat
    images: Tensor
    labels: Tensor
    pool: Tensor | None
    work: Work
    focus: Tensor | slice = field(default_factory=lambda: slice(None))

    def batches(self, indices: Tensor) -> list[Tensor]:
        """Cuts image indices into jobs, enough for every rank to have one."""
        size = min(self.target.batch_size, -(-len(indices) // self.work.ranks))
        return list(indices.split(size)) if len(indices) else []

    def take(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """These images and their labels, on the model's device."""
        return self.images[indices].to(self.work.device), self.labels[indices].to(self.work.device)


def _as_tensor(values: Any, name: str) -> Tensor:
    try:
        return torch.as_tensor(values).detach().cpu()
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from error


def checked_images(images: Any, name: str = "images", allow_uint8: bool = False) -> Tensor:
    """A float32 NCHW batch in [0, 1] on the CPU, or an error that says what is wrong with it."""
    if not isinstance(images, Tensor | np.ndarray):
        raise InputError(f"{name} must be a tensor or an array, not a {type(images).__name__}.")
    shape = tuple(images.shape)
    if 0 in shape:
        raise InputError(f"There are no {name}: their shape is {shape}.")
    if len(shape) != 4:
        raise InputError(f"{name} must have shape (count, channels, height, width), not {shape}.")
    if shape[3] in (1, 3, 4) and min(shape[1:3]) > 4:
        raise InputError(f"{name} of shape {shape} have their channels last. Use .permute(0, 3, 1, 2).")
    check_limits(f"The {name}", shape, 1 if allow_uint8 and images.itemsize == 1 else 4)
    images = _as_tensor(np.ascontiguousarray(images) if isinstance(images, np.ndarray) else images, name)
    if allow_uint8 and images.dtype == torch.uint8:
        return images
    if not images.is_floating_point():
        raise InputError(f"{name} must be floats in [0, 1], not {images.dtype}. Divide them by 255.")
    low, high = images.aminmax()
    if not (low >= 0 and high <= 1):
        raise InputError(
            f"{name} must lie in [0, 1], but run from {low:g} to {high:g}. Normalise inside the model, not before it."
        )
    return images.float().contiguous()


def checked_labels(labels: Any, count: int, num_classes: int) -> Tensor:
    """One int64 class an image on the CPU, or an error that says what is wrong with them."""
    labels = _as_tensor(labels, "labels")
    if labels.shape != (count,) or labels.is_floating_point():
        raise InputError(f"labels must be {count} whole numbers, not {labels.dtype} of shape {tuple(labels.shape)}.")
    labels = labels.to(torch.int64, copy=True)
    if labels.min() < 0 or labels.max() >= num_classes:
        raise InputError(f"labels run from {labels.min()} to {labels.max()}, but the model has {num_classes} classes.")
    return labels


@contextmanager
def attacking(
    model: nn.Module,
    images: Array,
    labels: Array,
    threat: Threat,
    seed: int,
    unlabelled: Array | None = None,
    batch_size: int | None = None,
    distributed: bool = False,
    progress: bool = False,
) -> Iterator[Context]:
    """Refuses bad input, then lends the model for the block. Afterwards it and the generators are as they were."""
    require(nn.Module, model=model)
    device = device_of(model, images.device if isinstance(images, Tensor) else torch.device("cpu"))
    with attack_modes(device), seeded(derive_seed(seed), device), frozen_eval(model, device) as model:
        clean = checked_images(images)
        pool = None if unlabelled is None else checked_images(unlabelled, "unlabelled images", allow_uint8=True)
        if pool is not None and pool.shape[1:] != clean.shape[1:]:
            raise InputError(f"unlabelled images have shape {tuple(pool.shape[1:])}, not {tuple(clean.shape[1:])}.")
        if batch_size is None:
            most = 128 if device.type == "cpu" else 512
            batch_size = max(min(most, most * 32 * 32 // clean[0, 0].numel()), 4)
        at_least(1, batch_size=batch_size)
        target = Target.of(model, clean[:16].to(device), batch_size)
        classes = checked_labels(labels, len(clean), target.num_classes)
        yield Context(target, threat, clean, classes, pool, Work(seed, device, target.passes, distributed, progress))
