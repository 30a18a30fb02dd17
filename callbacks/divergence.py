"""Ends a run that has diverged, before it overwrites a good checkpoint."""

import math
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from neurobust.errors import InputError
from neurobust.runtime.devices import worth_a_look

_DIVERGED = (
    "Training diverged: {} is not finite at step {}. The checkpoints saved so far are kept. "
    "Lower the learning rate or set gradient_clip_val."
)


class DivergenceCheck(Callback):
    """Checks the loss of every step, unless a scaler skips those that overflow in float16.

    A GPU's losses are read several at a time, since the host must wait for them.
    """

    def __init__(self) -> None:
        self._unread: list[tuple[int, Tensor]] = []

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        loss = outputs.get("loss") if isinstance(outputs, dict) and trainer.scaler is None else None
        if loss is not None:
            self._unread.append((trainer.global_step, loss.detach().reshape(())))
        if worth_a_look(index + 1, module.device) or trainer.is_last_batch:
            self._read(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._read(trainer)

    on_train_epoch_end = on_validation_start

    def _read(self, trainer: Trainer) -> None:
        if not self._unread:
            return
        (steps, losses), self._unread = zip(*self._unread, strict=True), []
        finite = torch.stack(losses).isfinite().cpu().tolist()
        if not trainer.strategy.reduce_boolean_decision(all(finite)):
            raise InputError(_DIVERGED.format("the loss", steps[-1 if all(finite) else finite.index(False)]))

    @staticmethod
    def before_saving(module: LightningModule) -> None:
        """A step can ruin a model after a finite loss. Modules call this: Lightning hides some saves from callbacks."""
        broken = [name for name, weight in module.named_parameters() if not weight.isfinite().all()]
        broken += [name for name, buffer in module.named_buffers() if buffer.isnan().any()]  # a mask may be infinite
        if not math.isfinite(module.trainer.callback_metrics.get("val/loss", 0)):
            broken.append("the validation loss")
        if broken:
            raise InputError(_DIVERGED.format(broken[0], module.global_step))
