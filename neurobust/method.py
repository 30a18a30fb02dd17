"""What every trainable method shares: self-describing checkpoints, a check of the data, and metrics."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self, cast

import torch
import torch.nn.functional as F
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torchmetrics import MeanMetric

from neurobust import checkpoints
from neurobust.data import ImageData
from neurobust.errors import InputError
from neurobust.settings import arguments_of

# Stored in checkpoints, so that `fit --ckpt_path` goes on as the run began.
RESUMED_TRAINER_SETTINGS = (
    "max_epochs",
    "max_steps",
    "precision",
    "accumulate_grad_batches",
    "gradient_clip_val",
    "gradient_clip_algorithm",
    "limit_train_batches",
    "check_val_every_n_epoch",
)


class Method(LightningModule):
    """Base of neurobust's LightningModules. Subclasses put `@recorded` on `__init__`.

    Attributes:
        gives_logits: Whether `forward` classifies images, and so can be attacked.
        monitors: The logged metrics that can pick the best checkpoint, the default first.
        history: The data and trainer settings of the checkpoint that a Trainer loaded into this module.
    """

    gives_logits = True
    monitors: tuple[str, ...] = ("val/accuracy", "val/loss", "val/robust_accuracy")

    def __init__(self) -> None:
        super().__init__()
        self.means = nn.ModuleDict()
        self.history: dict[str, Any] | None = None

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

    def start_fresh(self) -> None:
        """Reads starting weights from elsewhere, unless the module already has its own."""

    def validation_step(self, batch: Sequence[Tensor], index: int) -> None:
        self.evaluate_batch("val", *batch)

    def test_step(self, batch: Sequence[Tensor], index: int) -> None:
        self.evaluate_batch("test", *batch)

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

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        for name, weight in self.named_parameters():
            if not weight.isfinite().all():
                raise InputError(
                    f"Training diverged: {name} is not finite after step {self.global_step}. The checkpoints saved "
                    "so far are kept. Lower the learning rate or set gradient_clip_val."
                )
        trainer = {name: getattr(self.trainer, name) for name in RESUMED_TRAINER_SETTINGS}
        trainer["gradient_clip_algorithm"] = getattr(trainer["gradient_clip_algorithm"], "value", None)
        checkpoints.stamp(checkpoint, self, self._data(), {"trainer": trainer})

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored = checkpoints.parse(checkpoint, self.trainer.ckpt_path or "The checkpoint")
        self.history = {"data": stored.data, "trainer": stored.run["trainer"]}

    def _data(self) -> ImageData | None:
        data = getattr(self.trainer, "datamodule", None)
        return data if isinstance(data, ImageData) else None
