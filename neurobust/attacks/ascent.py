"""The projected-ascent loop behind every gradient attack."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from neurobust.attacks import losses
from neurobust.attacks.precision import rounding_error
from neurobust.inspection.target import Loss, Target
from neurobust.runtime.devices import worth_a_look
from neurobust.threats import Threat, per_image

_ANNEALED_SHARE = 0.7  # of the steps, by which an annealed backward pass has become the exact one


def falling_steps(count: int, first: float) -> list[float]:
    """Step sizes that fall from `first` toward 0 along a cosine."""
    return [first * (1 + math.cos(math.pi * step / count)) / 2 for step in range(count)]


def anneal(target: Target, step: int, steps: int) -> None:
    """Cools the target's backward pass, if that is annealed."""
    if target.annealing is not None:
        target.annealing.heat = max(1 - step / (_ANNEALED_SHARE * steps), 0)


def stop_margin(target: Target, images: Tensor, labels: Tensor) -> Tensor:
    """For each image, the margin beyond which neither rounding nor another draw is likely to undo an error."""
    logits = target.logits(images, 8)
    rounding = 1e-3 * logits.std(-1).mean(0) + rounding_error(target, images)
    return (rounding + 4 * losses.margin(logits, labels).std(0, correction=0)).nan_to_num(0)


def heading(velocity: Tensor, gradient: Tensor, x: Tensor, momentum: float) -> Tensor:
    """Takes the normalised gradient into the velocity, and returns that without the pixels that the box holds back.

    They would use up a step in L2. To leave them out of each gradient instead would bias the mean of a noisy one.
    """
    gradient = gradient.nan_to_num_(0)
    velocity.lerp_(gradient.div_(per_image(gradient.flatten(1).abs().mean(1)).clamp_min(1e-37)), 1 - momentum)
    return velocity.masked_fill(torch.where(velocity < 0, x <= 0, x >= 1), 0)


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
    noisy: bool = False,
) -> tuple[Tensor, Tensor]:
    """x <- project(x + size step(v)), where v is the running mean of the normalised gradient.

    Args:
        enough: A margin for each image at which work on it stops.
        noisy: The margins are too noisy to choose by. It keeps the last point, and stops by their running mean.

    Returns:
        The point after any step that had the largest margin, averaged over all draws, and that margin.
    """
    best, best_margin = start.clone(), torch.full_like(labels, -math.inf, dtype=images.dtype)
    active, x, velocity = torch.arange(len(images), device=images.device), start, torch.zeros_like(start)
    kept, kept_margin = best, best_margin  # of the active images

    def slope(step: int, point: Tensor) -> tuple[Tensor, Tensor]:
        anneal(target, step, len(step_sizes))
        return target.gradient(point, lambda logits, index: loss(logits, active[index]), draws)

    gradient = slope(0, x)[1]
    for step, size in enumerate(step_sizes, 1):
        direction = heading(velocity, gradient, x, momentum)
        x = threat.project(x + size * threat.step(direction), images)
        point = threat.rounded(x, images)  # x itself goes on unrounded, so that small steps add up
        logits, gradient = slope(step, point) if step < len(step_sizes) else (target.logits(point, draws), gradient)
        latest = losses.margin(logits, labels).mean(0).nan_to_num(math.inf)
        if noisy:
            kept, kept_margin = point, latest.lerp(kept_margin.nan_to_num(0, 0, 0), 0.5)
        else:
            kept, kept_margin = torch.where(per_image(latest >= kept_margin), point, kept), latest.maximum(kept_margin)
        if enough is None or not worth_a_look(step, x.device):
            continue
        if len(rows := torch.where(kept_margin <= enough)[0]) < len(active):
            best[active], best_margin[active] = kept, kept_margin
            state = (active, images, labels, enough, x, velocity, gradient, kept, kept_margin)
            active, images, labels, enough, x, velocity, gradient, kept, kept_margin = (each[rows] for each in state)
            if not len(active):
                break
    best[active], best_margin[active] = kept, kept_margin
    return best, best_margin
