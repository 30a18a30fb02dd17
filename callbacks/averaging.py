"""Shows what a weight EMA gains."""

from typing import Any

import torch
from lightning.pytorch import Callback, Trainer

from neurobust.runtime.seeds import seeded


class BothAccuracies(Callback):
    """For a `Classifier` with `ema_decay`, logs the accuracy of the weights that `val/accuracy` is not about.

    That is `val/latest_accuracy`, or `val/ema_accuracy` if `use_ema` is off. Training runs the same with or without it.
    """

    def on_validation_batch_end(
        self, trainer: Trainer, pl_module: Any, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if getattr(pl_module, "latest", None) is not None:
            name, other = ("latest", pl_module.latest) if pl_module.use_ema else ("ema", pl_module.network)
            with seeded(batch_idx, batch[0].device), torch.no_grad():
                pl_module.log_mean(f"val/{name}_accuracy", other(batch[0]).argmax(1) == batch[1])
