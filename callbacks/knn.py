"""Tracks what self-supervised pretraining has learned."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, Protocol, runtime_checkable

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from neurobust.data import ImageData
from neurobust.data.splits import Split
from neurobust.errors import InputError
from neurobust.evaluation.features import effective_rank, nearest_class, spread
from neurobust.runtime.jobs import Work
from neurobust.runtime.settings import at_least, recorded

_LEAST_SPREAD = 0.1
_LEAST_RANK = 1.2  # one axis then holds over 90% of the variance


@runtime_checkable
class Represents(Protocol):
    def represent(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Features, and their projections."""


class KNNProbe(Callback):
    """Classifies validation images by their nearest training images, and warns when the projections collapse.

    It logs `val/knn_accuracy`, `val/spread` and `val/effective_rank`, and leaves the random generators as they were.
    The module needs `represent(images)`, which gives features and their projections.

    Args:
        images: How many training images vote, and the most validation images that are classified. 0 turns it off.
        neighbours: Votes for each image, k.

    Attributes:
        collapsed: Whether the latest validation found a collapse.
    """

    @recorded
    def __init__(self, images: int = 5000, neighbours: int = 20) -> None:
        at_least(0, images=images)
        at_least(1, neighbours=neighbours)
        self.images, self.neighbours, self.collapsed = images, neighbours, False

    @staticmethod
    def suits(model: object, data: object) -> bool:
        return isinstance(model, Represents) and isinstance(data, ImageData) and data.contents.train is not None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._data: Any = getattr(trainer, "datamodule", None)
        if not self.suits(pl_module, self._data):
            raise InputError("The kNN probe needs a module with `represent`, and an ImageData with training images.")

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking or not self.images:
            return
        work, data = Work(0, pl_module.device, Counter(), trainer.world_size > 1), self._data
        bank, queries = (split.subset(slice(self.images)) for split in (data.train_split, data.evaluation_split()[1]))
        voters, _ = self._represent(work, pl_module, bank)
        features, projections = self._represent(work, pl_module, queries)
        right = nearest_class(features, voters, bank.labels, self.neighbours) == queries.labels
        width, rank = spread(projections), effective_rank(projections)
        figures = {"val/knn_accuracy": right.double().mean().item(), "val/spread": width, "val/effective_rank": rank}
        for name, value in figures.items():
            pl_module.log(name, value, prog_bar=name.endswith("accuracy"), sync_dist=True)
        earlier, self.collapsed = self.collapsed, not (width >= _LEAST_SPREAD and rank >= _LEAST_RANK)
        if self.collapsed and not earlier and trainer.is_global_zero:
            print(
                f"\nWARNING: After step {trainer.global_step}, the projections look collapsed: their spread is "
                f"{width:.2f} (1 is healthy) and their effective rank {rank:.1f}. Such an encoder tells few images "
                "apart, however low its loss. If this lasts, lower the learning rate or strengthen the augmentation."
            )

    @torch.no_grad()
    def _represent(self, work: Work, model: Any, split: Split) -> Iterator[Tensor]:
        """Features and projections of every image, the same on every rank. The ranks share the work."""

        def of(batch: Tensor) -> list[Tensor]:
            return [part.float().cpu() for part in model.represent(split[batch][0].to(model.device, model.dtype))]

        done = work.map("knn", of, torch.arange(len(split)).split(self._data.batch_size))
        return map(torch.cat, zip(*done, strict=True))
