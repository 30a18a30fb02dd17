"""Gathers the first images of an evaluation loop, in order and each once, whatever the number of ranks."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from torch import Tensor
from torch.utils.data import DistributedSampler

from neurobust.errors import InputError
from neurobust.inspection.context import checked_images


def check_batch(batch: Any) -> None:
    """Refuses a batch that the evaluator would refuse."""
    if not isinstance(batch, Sequence) or len(batch) < 2 or not all(isinstance(x, Tensor) for x in batch[:2]):
        raise InputError(f"The callback needs batches of (images, labels), not {type(batch).__name__}.")
    checked_images(batch[0])


def first_loader(trainer: Trainer) -> Any:
    """The first loader of the running validation or test."""
    loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
    loaders = list(loaders.values()) if isinstance(loaders, Mapping) else loaders
    return loaders[0] if isinstance(loaders, list | tuple) else loaders


class FirstImages:
    """Is given this rank's batches, and keeps as many as `limit` needs."""

    def __init__(self, limit: int | None) -> None:
        self._limit, self._count = limit, 0
        self._batches: list[tuple[Tensor, Tensor]] = []

    def add(self, batch: Any) -> None:
        if self._limit is None or self._count < self._limit:
            self._batches.append((batch[0].to("cpu", copy=True), batch[1].to("cpu", copy=True)))
            self._count += len(batch[1])

    def gather(self, loader: Any, distributed: bool) -> tuple[Tensor, Tensor]:
        """The same images and labels on every rank."""
        shares: list[Any] = [self._batches]
        if distributed:
            shares *= dist.get_world_size()
            dist.all_gather_object(shares, self._batches)
        sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", getattr(loader, "sampler", None))
        limit = self._limit
        if isinstance(sampler, DistributedSampler):
            total = len(sampler.dataset)  # type: ignore[arg-type]
            limit = min(limit or total, total)  # its padding comes last
        elif _all_alike(shares):
            shares = shares[:1]
        images, labels = (torch.cat([batch[part] for share in shares for batch in share]) for part in (0, 1))
        # Rank r holds images r, r + ranks, and so on.
        places = [torch.arange(sum(len(batch[1]) for batch in share)) for share in shares]
        order = torch.cat(places).argsort(stable=True)[:limit]
        return images[order], labels[order]


def _all_alike(shares: list[list[tuple[Tensor, Tensor]]]) -> bool:
    """Whether every rank has read the whole loader, as happens without a distributed sampler."""
    return all(share and torch.equal(share[0][0], shares[0][0][0]) for share in shares)
