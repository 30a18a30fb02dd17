"""Ends a run that has diverged, before it overwrites a good checkpoint."""

import math
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer

from neurobust.errors import InputError

_DIVERGED = (
    "Training diverged: {} is not finite at step {}. The checkpoints saved so far are kept. "
    "Lower the learning rate or set gradient_clip_val."
)


class DivergenceCheck(Callback):
    """Checks the loss of every step, unless a scaler skips those that overflow in float16."""

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any) -> None:
        loss = outputs.get("loss") if isinstance(outputs, dict) and trainer.scaler is None else None
        if loss is not None and not trainer.strategy.reduce_boolean_decision(bool(loss.isfinite())):
            raise InputError(_DIVERGED.format("the loss", trainer.global_step))

    @staticmethod
    def before_saving(module: LightningModule) -> None:
        """A step can ruin a model after a finite loss. Modules call this: Lightning hides some saves from callbacks."""
        broken = [name for name, weight in module.named_parameters() if not weight.isfinite().all()]
        broken += [name for name, buffer in module.named_buffers() if buffer.isnan().any()]  # a mask may be infinite
        if not math.isfinite(module.trainer.callback_metrics.get("val/loss", 0)):
            broken.append("the validation loss")
        if broken:
            raise InputError(_DIVERGED.format(broken[0], module.global_step))
