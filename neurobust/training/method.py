"""What every trainable method shares: self-describing checkpoints, a check of the data, and metrics."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self, cast

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn
from torchmetrics import MeanMetric

from neurobust.data import ImageData
from neurobust.errors import InputError
from neurobust.runtime.seeds import derive_seed
from neurobust.runtime.settings import arguments_of
from neurobust.storage import checkpoints
from neurobust.training import resuming
from neurobust.training.metering import COST, Meter, with_sources


class Method(LightningModule):
    """Base of neurobust's LightningModules. Subclasses put `@recorded` on `__init__`.

    Attributes:
        gives_logits: Whether `forward` classifies images, and so can be attacked.
        monitors: The logged metrics that can pick the best checkpoint, the default first.
        sources: The recipes of other checkpoints that this module took weights from.
        history: The recipe of the checkpoint that a Trainer loaded into this module.
        training_seed: That checkpoint's seed.
    """

    gives_logits = True
    monitors: tuple[str, ...] = ("val/accuracy", "val/loss", "val/robust_accuracy")

    def __init__(self) -> None:
        super().__init__()
        self.means = nn.ModuleDict()
        self.sources: dict[str, Any] = {}
        self.history: dict[str, Any] | None = None
        self.training_seed: int | None = None
        self._resumed_at = 0
        self._meter: Meter | None = Meter()  # None after a checkpoint that does not say what it cost

    @property
    def training_cost(self) -> dict[str, Any] | None:
        """The `images`, `seconds` and `cpu_seconds` of training so far, and those of its `sources`, if known."""
        return with_sources(self._own_cost(), self.sources)

    def _own_cost(self) -> dict[str, Any] | None:
        cost = self._meter and self._meter.reading()
        return cost if cost and cost["images"] else None

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: str | Path, map_location: Any = None, **replacements: Any
    ) -> Self:
        """Rebuilds the module from its checkpoint, with the safe loader."""
        with checkpoints.trusting([cls]):
            model = checkpoints.read(checkpoint_path).restore(**replacements)
        if not isinstance(model, cls):
            raise InputError(f"{checkpoint_path} holds a {type(model).__name__}, not a {cls.__name__}.")
        return model if map_location is None else model.to(map_location)

    def setup(self, stage: str) -> None:
        if (data := self._data()) is not None:
            self.check_fits(data)

    def check_fits(self, data: ImageData) -> None:
        """Refuses data whose images or classes are not those that the networks were built for."""
        for module in self.modules():
            for name, value in data.shape_settings().items():
                built = arguments_of(module).get(name, value)
                if (list(built) if isinstance(built, tuple) else built) != value:
                    raise InputError(f"This {type(module).__name__} has {name} = {built}, but the data needs {value}.")

    def on_fit_start(self) -> None:
        self.start_fresh()
        if self._resumed_at or self.trainer.world_size > 1:
            # One seed would replay the first epoch's draws after a resume, and give all ranks the same ones.
            torch.manual_seed(derive_seed(int(torch.randint(2**31, ())), self._resumed_at, self.global_rank))

    def start_fresh(self) -> None:
        """Reads starting weights from elsewhere, unless the module already has its own."""

    def on_train_start(self) -> None:
        if self._meter:
            self._meter.start()

    def on_train_batch_start(self, batch: Sequence[Tensor], index: int) -> None:
        if self._meter:
            self._meter.count(len(batch[0]) * self.trainer.world_size)

    def on_train_batch_end(self, outputs: Any, batch: Any, index: int) -> None:
        loss = outputs.get("loss") if isinstance(outputs, dict) else None
        if self.trainer.scaler is not None:  # it skips a step that overflows in float16, and training goes on
            return
        if loss is not None and not self.trainer.strategy.reduce_boolean_decision(bool(loss.isfinite())):
            raise self._diverged("the loss")

    def _diverged(self, what: str) -> InputError:
        return InputError(
            f"Training diverged: {what} is not finite at step {self.global_step}. The checkpoints saved so far are "
            "kept. Lower the learning rate or set gradient_clip_val."
        )

    def on_validation_start(self) -> None:
        if self._meter:
            self._meter.stop()

    def on_validation_end(self) -> None:
        if self._meter and self.trainer.state.fn == TrainerFn.FITTING and not self.trainer.sanity_checking:
            self._meter.start()

    def on_train_end(self) -> None:
        if self._meter:
            self._meter.stop()

    def total_steps(self, needed_by: str) -> float:
        """The optimiser steps of the whole fit."""
        if not 1 <= (steps := self.trainer.estimated_stepping_batches) < math.inf:
            raise InputError(f"{needed_by} needs an end: set max_epochs or max_steps.")
        return steps

    def validation_step(self, batch: Sequence[Tensor], index: int) -> None:
        self._evaluate_in_full_precision("val", *batch)

    def test_step(self, batch: Sequence[Tensor], index: int) -> None:
        self._evaluate_in_full_precision("test", *batch)

    def _evaluate_in_full_precision(self, stage: str, images: Tensor, labels: Tensor) -> None:
        """Clean and attacked figures need one arithmetic, whichever the training uses."""
        with torch.autocast(images.device.type, enabled=False):
            self.evaluate_batch(stage, images, labels)

    def evaluate_batch(self, stage: str, images: Tensor, labels: Tensor) -> None:
        """Logs the metrics of a validation or test batch."""
        self.score(stage, self(images), labels)

    def score(self, stage: str, logits: Tensor, labels: Tensor) -> Tensor:
        """Logs a batch's cross-entropy and accuracy, and returns the former."""
        losses = F.cross_entropy(logits.float(), labels, reduction="none")
        self.log_mean(f"{stage}/loss", losses)
        self.log_mean(f"{stage}/accuracy", logits.argmax(1) == labels)
        return losses.mean()

    def log_mean(self, name: str, values: Tensor) -> None:
        """Logs the mean of one value per image: by step in training, else over all batches and ranks."""
        values, shown = values.detach().float(), name.endswith(("/loss", "/accuracy", "/energy"))
        if self.trainer.training:
            self.log(name, values.mean(), prog_bar=shown)
            return
        if name not in self.means:
            with torch.inference_mode(False):  # the metric outlives this loop
                self.means[name] = MeanMetric(nan_strategy="disable").to(self.device)
        mean = cast(MeanMetric, self.means[name])
        mean.update(values)
        self.log(name, mean, prog_bar=shown, metric_attribute=f"means.{name}")

    def _check_finite(self) -> None:
        """A step can ruin the model after a finite loss, even with weights that are merely huge."""
        broken = [name for name, weight in self.named_parameters() if not weight.isfinite().all()]
        broken += [name for name, buffer in self.named_buffers() if buffer.isnan().any()]  # a mask may be infinite
        if not math.isfinite(self.trainer.callback_metrics.get("val/loss", 0)):
            broken.append("the validation loss")
        if broken:
            raise self._diverged(broken[0])

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._check_finite()
        trainer = {name: getattr(self.trainer, name) for name in resuming.TRAINER_SETTINGS}
        trainer["gradient_clip_algorithm"] = getattr(trainer["gradient_clip_algorithm"], "value", None)
        data, seed = self._data(), os.environ.get("PL_GLOBAL_SEED")  # where seed_everything leaves it
        facts = data and resuming.facts_about(data)
        run = {"trainer": trainer, "seed": seed and int(seed), "data": facts, "sources": self.sources}
        checkpoints.stamp(checkpoint, self, data, run | {COST: self._own_cost()})

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored = checkpoints.parse(checkpoint, self.trainer.ckpt_path or "The checkpoint")
        fitting = self.trainer.state.fn == TrainerFn.FITTING
        self.check_checkpoint(stored, self._data(), fitting)
        self.sources = {**stored.run["sources"], **self.sources}
        self.history, self.training_seed = {**stored.recipe, "sources": self.sources}, stored.run["seed"]
        self._meter = Meter(stored.run[COST]) if stored.run.get(COST) else None
        if fitting:
            resuming.apply_settings(checkpoint, stored, arguments_of(self))
            self._resumed_at = checkpoint["global_step"]

    def check_checkpoint(self, stored: checkpoints.Checkpoint, data: ImageData | None, fitting: bool) -> None:
        """Refuses a checkpoint that cannot be resumed, or fairly scored on this data."""
        if data is not None:
            resuming.check_data(stored, data)
        if fitting:
            resuming.check_resumable(stored, arguments_of(self))

    def _data(self) -> ImageData | None:
        data = getattr(self.trainer, "datamodule", None)
        return data if isinstance(data, ImageData) else None
