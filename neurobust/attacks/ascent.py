"""The projected-ascent loop behind every gradient attack."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from neurobust.attacks import losses
from neurobust.inspection.target import Loss, Target
from neurobust.threats import Threat, per_image


def falling_steps(count: int, first: float) -> list[float]:
    """Step sizes that fall from `first` toward 0 along a cosine."""
    return [first * (1 + math.cos(math.pi * step / count)) / 2 for step in range(count)]


def stop_margin(target: Target, images: Tensor, labels: Tensor) -> Tensor:
    """For each image, the margin beyond which neither rounding nor another draw is likely to undo an error."""
    logits = target.logits(images, 8)
    rounding = 1e-3 * logits.std(-1).mean(0)
    return (rounding + 4 * losses.margin(logits, labels).std(0, correction=0)).nan_to_num(0)


def ascend(
    target: Target,
    images: Tensor,
    labels: Tensor,
    threat: Threat,
    loss: Loss,
    start: Tensor,
    step_sizes: Sequence[float],
    draws: int = 1,
    momentum: float = 0.0,
    enough: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """x <- project(x + step eps steepest(v)), where v is the running mean of the normalised gradient.

    Args:
        enough: A margin for each image at which work on it stops.

    Returns:
        The point after any step that had the largest margin, averaged over all draws, and that margin.
    """
    best, best_margin = start.clone(), torch.full_like(labels, -math.inf, dtype=images.dtype)
    active, x, velocity = torch.arange(len(images), device=images.device), start, torch.zeros_like(start)

    def loss_of_active(logits: Tensor, index: Tensor) -> Tensor:
        return loss(logits, active[index])

    _, gradient = target.gradient(x, loss, draws)
    for step, size in enumerate(step_sizes, 1):
        # Pixels that the box holds back would otherwise use up an L2 step.
        gradient = gradient.nan_to_num(0).masked_fill(((x <= 0) & (gradient < 0)) | ((x >= 1) & (gradient > 0)), 0)
        velocity = velocity.lerp(gradient / per_image(gradient.flatten(1).abs().mean(1)).clamp_min(1e-37), 1 - momentum)
        x = threat.project(x + size * threat.eps * threat.steepest(velocity), images[active])
        if step < len(step_sizes):
            logits, gradient = target.gradient(x, loss_of_active, draws)
        else:
            logits = target.logits(x, draws)
        margin = losses.margin(logits, labels[active]).mean(0).nan_to_num(math.inf)
        better = margin >= best_margin[active]
        best[active[better]], best_margin[active[better]] = x[better], margin[better]
        if enough is not None and not (going := margin <= enough[active]).all():
            active, x, velocity, gradient = active[going], x[going], velocity[going], gradient[going]
            if not len(active):
                break
    return best, best_margin
