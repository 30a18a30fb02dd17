"""Tracks what self-supervised pretraining has learned."""

from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from neurobust.data import ImageData
from neurobust.data.splits import Split
from neurobust.errors import InputError
from neurobust.evaluation.features import effective_rank, nearest_class, spread
from neurobust.runtime.seeds import derive_seed, seeded
from neurobust.runtime.settings import at_least, recorded

_LEAST_SPREAD = 0.1
_LEAST_RANK = 1.2  # one axis then holds over 90% of the variance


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

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not hasattr(pl_module, "represent"):
            raise InputError(f"The kNN probe needs a module with `represent`, which {type(pl_module).__name__} lacks.")
        data = getattr(trainer, "datamodule", None)
        if not isinstance(data, ImageData) or data.contents.train is None:
            raise InputError("The kNN probe needs one of neurobust's data modules, with training images.")
        self._data = data

    def on_validation_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.sanity_checking or not self.images:
            return
        bank, queries = (
            split.subset(slice(self.images)) for split in (self._data.train_split, self._data.evaluation_split()[1])
        )
        with seeded(derive_seed("knn", trainer.global_rank), pl_module.device), torch.no_grad():
            voters, _ = self._represent(trainer, pl_module, bank)
            features, projections = self._represent(trainer, pl_module, queries)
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

    def _represent(self, trainer: Trainer, model: Any, split: Split) -> tuple[Tensor, Tensor]:
        """Features and projections of every image, the same on every rank. The ranks share the work."""
        batches = list(enumerate(torch.arange(len(split)).split(self._data.batch_size)))
        done = {
            number: [part.float().cpu() for part in model.represent(split[batch][0].to(model.device, model.dtype))]
            for number, batch in batches[trainer.global_rank :: trainer.world_size]
        }
        if trainer.world_size > 1:
            shares: list[Any] = [None] * trainer.world_size
            dist.all_gather_object(shares, done)
            done = {number: parts for share in shares for number, parts in share.items()}
        features, projections = map(torch.cat, zip(*(done[number] for number, _ in batches), strict=True))
        return features, projections
