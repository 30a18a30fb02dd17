"""Accuracy on corrupted copies of a test set."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from neurobust.attacks import Threat, losses
from neurobust.attacks.context import Array, attacking
from neurobust.evaluation import statistics


def corruption_accuracy(
    model: nn.Module, parts: Iterable[tuple[str, int, Array, Array]], seed: int = 0, distributed: bool = False
) -> list[dict[str, Any]]:
    """One row for each (kind, severity, images, labels), from one draw an image. Assign it to `report.corruptions`."""
    return [
        {"kind": kind, "severity": severity, **_accuracy(model, images, labels, seed, distributed)}
        for kind, severity, images, labels in parts
    ]


def _accuracy(model: nn.Module, images: Array, labels: Array, seed: int, distributed: bool) -> dict[str, Any]:
    with attacking(model, images, labels, Threat("linf", 0), seed, distributed=distributed) as context:

        def right(batch: Tensor) -> Tensor:
            part, classes = context.take(batch)
            return (losses.predictions(context.target.logits(part))[0] == classes).cpu()

        correct = torch.cat(context.work.map("corrupted", right, context.batches(torch.arange(len(labels)))))
    return {"images": len(correct), "accuracy": statistics.estimate(correct)}
