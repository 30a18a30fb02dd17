"""Validates the weights that `max_steps` ends a run with."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer


class ValidateLastStep(Callback):
    """Lightning validates at the ends of epochs, so a run that stops within one would have no best checkpoint."""

    def __init__(self) -> None:
        self._stride: int | None = None

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        if trainer.global_step == trainer.max_steps and trainer.enable_validation:
            trainer.should_stop = True  # Lightning validates before it obeys, if this epoch is one that it validates
            self._stride = trainer.check_val_every_n_epoch
            trainer.check_val_every_n_epoch = self._stride and 1

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._stride is not None:
            trainer.check_val_every_n_epoch, self._stride = self._stride, None

    on_train_epoch_end = on_validation_start  # in case there was no validation after all
