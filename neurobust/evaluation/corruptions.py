"""Accuracy on corrupted copies of a test set."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from neurobust.attacks import Attack, Threat, losses
from neurobust.evaluation import statistics
from neurobust.inspection.context import Array, Context, attacking
from neurobust.report.record import Corruption
from neurobust.runtime.devices import exact_float32
from neurobust.stock.normalisation import Channels


def corruption_accuracy(
    model: nn.Module,
    parts: Iterable[tuple[str, int, Array, Array]],
    seed: int = 0,
    distributed: bool = False,
    batch_size: int | None = None,
    mean: Channels | None = None,
    std: Channels | None = None,
) -> list[dict[str, Any]]:
    """Measures accuracy on corrupted images, from one draw an image. Assign the result to `report.corruptions`.

    Each of `parts` is `(kind, severity, images, labels)`, and gives one row. The other arguments are as in `evaluate`.
    """
    rows, nothing = [], Threat.parse("linf", 0)
    for kind, severity, images, labels in parts:
        with attacking(
            model, images, labels, nothing, seed, None, batch_size, distributed, False, mean, std
        ) as context:
            accuracy = statistics.estimate(right_after(context, None, "corrupted"))
        rows.append(Corruption(kind=kind, severity=severity, images=len(labels), accuracy=accuracy).model_dump())
    return rows


def right_after(context: Context, change: Attack | None, name: str) -> Tensor:
    """Whether one draw of the model gets each image right, after the change if there is one."""

    def right(batch: Tensor) -> list[Tensor]:
        images, labels = context.take(batch)
        images = images if change is None else change.candidates(context, batch)[0]
        with exact_float32():
            return [(losses.predictions(context.target.logits(images))[0] == labels).cpu()]

    return context.work.rows(name, right, context.batches(torch.arange(len(context.labels))))[0]
