"""Gathers the first images of an evaluation loop, in order and each once, whatever the number of ranks."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor
from torch.utils.data import DistributedSampler

from neurobust.callbacks.termination import terminable
from neurobust.data.batches import sampler_of, unpacked
from neurobust.data.store import ImageStore, images_at_once
from neurobust.inspection.context import checked_images, checked_labels
from neurobust.report.page import Page
from neurobust.runtime.jobs import from_every_rank
from neurobust.storage.files import new_folder

UNFINISHED = ".unfinished"


class ImageCallback(Callback):
    """Hands `use` the first images of every validation and test, and in fit of those that are due.

    Attributes:
        images: How many. None is all, or `images_in_fit`.
        every_n_epochs: In fit, they are due after every this many epochs and at the last validation. 0 is never.
        resume_dir: Where one whose work is long keeps the finished parts, so that it can go on after a kill.
    """

    images: int | None = None
    images_in_fit: int | None = None
    every_n_epochs: int | None = 0
    resume_dir: str | Path | None = None
    _seen: "FirstImages | None" = None

    def check(self, model: LightningModule, fitting: bool = False) -> None:
        """Fails now on what would otherwise fail after long work."""

    def preview(self, trainer: Trainer, model: LightningModule, batch: Any) -> None:
        """Sees the first batch before the model's own step does, and refuses what the evaluator would."""
        checked_images(self.unpack(batch)[0])

    def unpack(self, batch: Any) -> tuple[Tensor, Any]:
        """A batch's images and labels."""
        return unpacked(batch)

    def use(self, trainer: Trainer, model: LightningModule, images: Tensor, labels: Tensor) -> None:
        """Runs on every rank, with the same images on the CPU."""
        raise NotImplementedError

    def use_stored(self, trainer: Trainer, model: LightningModule, images: ImageStore, labels: Tensor) -> None:
        """Override this in place of `use` if the images need not all be in memory."""
        self.use(trainer, model, images[:], labels)

    def unfinished(self, trainer: Trainer) -> str | Path:
        """`resume_dir`, or its default under this Trainer."""
        return self.resume_dir or Path(trainer.default_root_dir, UNFINISHED)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self.check(pl_module, stage == TrainerFn.FITTING)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._seen = None
        if trainer.state.fn != TrainerFn.FITTING:
            self._seen = FirstImages(self.images)
        elif self.every_n_epochs != 0 and not trainer.sanity_checking:
            epoch = trainer.current_epoch + 1
            stride = trainer.check_val_every_n_epoch or 1  # epochs since the previous validation, and to the next
            last = epoch <= (trainer.max_epochs or -1) < epoch + stride or trainer.global_step == trainer.max_steps
            if last or trainer.should_stop or epoch % (self.every_n_epochs or 1) < stride:
                self._seen = FirstImages(self.images or self.images_in_fit)

    def on_validation_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if batch_idx == dataloader_idx == 0 and (self._seen is not None or self.every_n_epochs != 0):
            self.preview(trainer, pl_module, batch)  # in the sanity check, if there is one, and so before any training
        if self._seen is not None and dataloader_idx == 0:
            self._seen.add(self.unpack(batch))

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._seen is not None:
            gathered, self._seen = self._seen.stored(first_loader(trainer), trainer.world_size > 1), None
            with terminable(trainer):
                self.use_stored(trainer, pl_module, *gathered)

    def on_test_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_validation_epoch_start(trainer, pl_module)

    def on_test_batch_start(self, *args: Any, **kwargs: Any) -> None:
        self.on_validation_batch_start(*args, **kwargs)

    def on_test_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_validation_epoch_end(trainer, pl_module)


def publish(trainer: Trainer, result: Page) -> None:
    """Saves a result in the Trainer's log folder, apart from any earlier one, and prints it."""
    folder = Path(trainer.log_dir or trainer.default_root_dir)  # every rank must ask
    if trainer.is_global_zero:
        page = result.save(new_folder(folder / result.kind) if (folder / f"{result.kind}.json").exists() else folder)
        print(f"\n{result}\n\n{result.kind.capitalize()}: {page}")


def first_loader(trainer: Trainer) -> Any:
    """The first loader of the running validation or test."""
    loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
    loaders = list(loaders.values()) if isinstance(loaders, Mapping) else loaders
    return loaders[0] if isinstance(loaders, list | tuple) else loaders


class FirstImages:
    """Is given this rank's batches, and keeps as many as `limit` needs."""

    def __init__(self, limit: int | None) -> None:
        self._limit, self._labels = limit, list[int]()
        self._images: ImageStore | None = None

    def add(self, batch: Any) -> None:
        wanted = len(batch[0]) if self._limit is None else self._limit - len(self._labels)
        if wanted > 0:
            images = checked_images(batch[0][:wanted])
            self._images = ImageStore(images.shape[1:]) if self._images is None else self._images
            self._images.append(images)
            self._labels += checked_labels(batch[1], len(batch[0]))[:wanted].tolist()

    def gather(self, loader: Any, distributed: bool) -> tuple[Tensor, Tensor]:
        """The same images and labels on every rank."""
        images, labels = self.stored(loader, distributed)
        return images[:], labels

    def stored(self, loader: Any, distributed: bool) -> tuple[ImageStore, Tensor]:
        """As `gather`, with few images in memory at a time."""
        if not distributed:
            assert self._images is not None
            return self._images, torch.tensor(self._labels)
        shares = from_every_rank((self._labels, None if self._images is None else self._images[0]))
        first, limit = shares[0][1], self._limit
        sampler = sampler_of(loader)
        if isinstance(sampler, DistributedSampler):
            total = len(sampler.dataset)  # type: ignore[arg-type]
            limit = min(limit or total, total)  # its padding comes last
        elif all(share[0] == shares[0][0] and torch.equal(share[1], first) for share in shares):
            shares = shares[:1]  # every rank has read the whole loader
        images, labels, step = ImageStore(first.shape), list[int](), images_at_once(first.shape)
        for start in range(0, max(len(share[0]) for share in shares), step):
            parts = from_every_rank(() if self._images is None else self._images[start : start + step])
            for row in range(max(map(len, parts))):  # rank r holds images r, r + ranks, and so on
                for part, (classes, _) in zip(parts, shares, strict=False):
                    if row < len(part) and (limit is None or len(labels) < limit):
                        images.append(part[row, None])
                        labels.append(classes[start + row])
        return images, torch.tensor(labels)
