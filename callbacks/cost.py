"""Counts what a training run costs."""

import time
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Callback, Trainer

from neurobust.storage.checkpoints import COST


class CostMeter(Callback):
    """Adds up the `images`, `seconds` and `cpu_seconds` of training, without validation.

    Attributes:
        totals: So far. None is unknown, as after a checkpoint that does not say what it cost.
    """

    def __init__(self) -> None:
        self.totals: dict[str, Any] | None = {}

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._since = time.perf_counter(), time.process_time()

    on_validation_end = on_train_start

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        (wall, cpu), images = self._since, len(batch[0]) * trainer.world_size
        self.on_train_start(trainer, module)
        step = {"images": images, "seconds": self._since[0] - wall, "cpu_seconds": self._since[1] - cpu}
        if self.totals is not None:
            self.totals = {name: self.totals.get(name, 0) + value for name, value in step.items()}


def with_sources(cost: Mapping[str, Any] | None, sources: Mapping[str, Any]) -> dict[str, Any] | None:
    """A reading, and under `sources` those of the runs that it took weights from. None is unknown."""
    inherited = {
        name: with_sources(recipe.get(COST), recipe["sources"]) if isinstance(recipe, Mapping) else None
        for name, recipe in sources.items()
    }
    return {**cost, "sources": inherited} if cost else None
