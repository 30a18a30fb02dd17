"""Checks a model and its images, and sets them up for attack."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neurobust.data.images import check_limits
from neurobust.data.store import Images, ImageStore
from neurobust.errors import InputError
from neurobust.inspection.frozen import Function, Model, as_module, frozen_eval
from neurobust.inspection.state import Snapshot
from neurobust.inspection.target import Target
from neurobust.runtime.clock import Clock, Passes
from neurobust.runtime.devices import attack_modes, device_of
from neurobust.runtime.jobs import Work
from neurobust.runtime.seeds import derive_seed, seeded
from neurobust.runtime.settings import at_least
from neurobust.stock.normalisation import Channels, with_normalisation
from neurobust.threats import Threat, aimed_at

Array = Tensor | np.ndarray

_LEAST_SHARE = 16  # images; fewer are not worth a rank of their own


@dataclass(frozen=True)
class Context:
    """Everything an attack may use. Images stay on the CPU, and go to the model's device a batch at a time.

    Attributes:
        images: The clean ones: the tensor that was given, or an `ImageStore`. Index them, and take few at a time.
        pool: Unlabelled images like those under test: uint8, or floats in [0, 1].
        targets: In a targeted threat, the class that each image must be taken to.
        focus: The images that the attack being prepared will run on.
        worst: Each image's worst candidate so far, if any attack has run.
        aims: For each image, the wrong classes that a stage of the audit aims at, and -1 in place of the others.
        stop_margins: For each image, the margin at which such a stage leaves it.
        kept: Work that later attacks go on from, such as a surrogate.
    """

    target: Target
    threat: Threat
    images: Any
    labels: Tensor
    pool: Tensor | None
    work: Work
    targets: Tensor | None = None
    focus: Tensor | slice = field(default_factory=lambda: slice(None))
    worst: Images | None = None
    aims: Tensor | None = None
    stop_margins: Tensor | None = None
    kept: dict[Any, Any] = field(default_factory=dict)

    def batches(self, indices: Tensor) -> list[Tensor]:
        """Cuts image indices into jobs of equal size, whose number 2, 4 or 8 ranks share evenly.

        The cut, and so the result, depends on the number of ranks only where some would otherwise have no job.
        Only a company depends on the batch size.
        """
        if self.target.habits.batch_dependent:
            numbers = self._companies(indices)
            return [indices[numbers == number] for number in numbers.unique()]
        count = -(-len(indices) // usual_batch_size(self.images, self.work.device))
        count = next((each for each in (0, 1, 2, 4) if each >= count), -(-count // 8) * 8)
        count = min(max(count, min(self.work.ranks, len(indices) // _LEAST_SHARE)), len(indices))
        return list(indices.tensor_split(count)) if count else []

    def on(self, images: Images, labels: Tensor, targets: Tensor | None = None) -> "Context":
        """The same model and work, on other images of this shape."""
        _check_range(labels, self.target.num_classes)
        return replace(self, images=images, labels=labels, targets=targets, kept={})

    def only(self, rows: Tensor) -> "Context":
        """The same, on some of its images."""
        return self.on(self.images[rows], self.labels[rows], None if self.targets is None else self.targets[rows])

    def goals(self, indices: Tensor) -> Tensor:
        """The labels that attacks get for these images: the true ones, or those that aim at the targets."""
        return self.labels[indices] if self.targets is None else aimed_at(self.targets[indices])

    def _companies(self, indices: Tensor) -> Tensor:
        """Consecutive images form companies of nearly equal size, so that none is left alone."""
        return indices * -(-len(self.labels) // self.target.batch_size) // len(self.labels)

    def company_of(self, batch: Tensor) -> Tensor:
        """The indices of all the images that these must be seen with: everyone, if answers do not depend on it."""
        if not self.target.habits.batch_dependent:
            return torch.arange(len(self.labels))
        return torch.where(self._companies(torch.arange(len(self.labels))) == self._companies(batch[0]))[0]

    def target_for(self, batch: Tensor) -> Target:
        """The target. If its answers depend on the batch, it sees these images among their company's worst so far."""
        if not self.target.habits.batch_dependent:
            return self.target
        company = (self.images if self.worst is None else self.worst)[self.company_of(batch)]
        return replace(self.target, company=company.to(self.work.device))

    def take(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """These images and their `goals`, on the model's device."""
        return self.images[indices].to(self.work.device), self.goals(indices).to(self.work.device)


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
            f"{name} must lie in [0, 1], but run from {low:g} to {high:g}. Normalise inside the model, not before it: "
            "take Normalize out of the transform, and give its values as `mean` and `std`."
        )
    return images.float().flatten().view(shape)  # `contiguous` would keep odd strides where there is one channel


def checked_labels(labels: Any, count: int) -> Tensor:
    """One int64 class an image on the CPU, or an error that says what is wrong with them."""
    labels = _as_tensor(labels, "labels")
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and ((labels == 0) | (labels == 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.long().argmax(1)
    if labels.shape != (count,) or (labels != labels.long()).any():
        raise InputError(f"labels must be {count} whole numbers, not {labels.dtype} of shape {tuple(labels.shape)}.")
    return labels.to(torch.int64, copy=True)


def _check_range(labels: Tensor, num_classes: int) -> None:
    low, high = labels.aminmax()
    if low < 0 or high >= num_classes:
        advice = " Labels count from 0, not 1." if low > 0 and high == num_classes else ""
        raise InputError(f"labels run from {low} to {high}, but the model has {num_classes} classes.{advice}")


def usual_batch_size(images: Images, device: torch.device) -> int:
    """At 224 pixels, 4 on a CPU and 64 on a GPU, where the activations of a ViT-B take about 0.15 GB an image."""
    most, pixels = (128, 128 * 32 * 32) if device.type == "cpu" else (512, 64 * 224 * 224)
    return max(min(most, pixels // images.shape[2:].numel()), 4)


@contextmanager
def lent(
    model: Model,
    images: Tensor,
    batch_size: int,
    labels: Tensor | None = None,
    mean: Channels | None = None,
    std: Channels | None = None,
) -> Iterator[Target]:
    """The model as a target on the images' device. Its weights are frozen, unless it runs backward passes itself."""
    sample = images[: min(2, batch_size)]
    with frozen_eval(with_normalisation(as_module(model), sample, mean, std), sample) as (module, state):
        target = Target.of(module, images, batch_size, labels)
        target = replace(target, passes=Passes(target.passes))
        for weight in state.weights if not target.trace.backward_passes else ():
            weight.requires_grad_(False)
        yield target


@contextmanager
def attacking(
    model: Model,
    images: Array | ImageStore,
    labels: Array,
    threat: Threat,
    seed: int,
    unlabelled: Array | None = None,
    batch_size: int | None = None,
    distributed: bool = False,
    progress: bool = False,
    mean: Channels | None = None,
    std: Channels | None = None,
    clock: Clock | None = None,
) -> Iterator[Context]:
    """Refuses bad input, then lends the model for the block. Afterwards it and the generators are as they were."""
    device = images.device if isinstance(images, Tensor) else torch.device("cpu")
    model = as_module(model)
    if isinstance(model, Function):
        device = next((weight.device for weight in Snapshot(model).weights), device)
    device = device_of(model, device)
    with attack_modes(device), seeded(derive_seed(seed), device):
        clean = images if isinstance(images, ImageStore) else checked_images(images)
        pool = None if unlabelled is None else checked_images(unlabelled, "unlabelled images", allow_uint8=True)
        if pool is not None and pool.shape[1:] != clean.shape[1:]:
            raise InputError(f"unlabelled images have shape {tuple(pool.shape[1:])}, not {tuple(clean.shape[1:])}.")
        at_least(1, batch_size=batch_size)
        classes = checked_labels(labels, len(clean))
        batch_size = batch_size or usual_batch_size(clean, device)
        with lent(model, clean[:16].to(device), batch_size, classes, mean, std) as target:
            _check_range(classes, target.num_classes)
            work = Work(seed, device, target.passes, distributed, progress, clock)
            yield Context(target, threat, clean, classes, pool, work)
