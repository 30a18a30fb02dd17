"""`flops`: what a fit would cost on one device."""

import math

from jsonargparse import Namespace

from neurobust.data import ImageData
from neurobust.errors import InputError
from neurobust.report.tables import as_text
from neurobust.training.method import Method


def training_cost(model: Method, data: ImageData, trainer: Namespace) -> str:
    """A table of the FLOPs of training, without validation."""
    batches, limit = len(data.train_dataloader()), trainer.limit_train_batches
    if limit is not None:
        batches = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
    totals = [batches * trainer.max_epochs] if trainer.max_epochs not in (None, -1) else []
    if trainer.max_steps != -1 and batches:
        epochs, steps = divmod(trainer.max_steps, math.ceil(batches / trainer.accumulate_grad_batches))
        totals.append(epochs * batches + steps * trainer.accumulate_grad_batches)
    if not totals:
        raise InputError("A count of FLOPs needs an end: set max_epochs or max_steps.")
    images = min(totals) * min(data.batch_size, len(data.train_split))
    each = model.training_flops(data.shape_settings()["image_shape"])
    figures = {"FLOPs an image": f"{each:.4e}", "images seen": f"{images:,}", "training FLOPs": f"{each * images:.3e}"}
    return as_text([{"model": type(model).__name__, **figures}])
