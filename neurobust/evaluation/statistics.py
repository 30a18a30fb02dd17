"""Accuracies with 95% intervals. Images are the independent samples; draws of one image are not."""

import math

import torch
from torch import Tensor

from neurobust.report.record import Estimate

_Z = 1.959964


def estimate(correct: Tensor) -> Estimate:
    """The mean of one value in [0, 1] an image, with Wilson's interval, which errs wide where values are fractions."""
    count, mean = len(correct), correct.double().mean().item()
    centre = (mean + _Z**2 / (2 * count)) / (1 + _Z**2 / count)
    half = _Z * math.sqrt(mean * (1 - mean) / count + _Z**2 / (4 * count**2)) / (1 + _Z**2 / count)
    return Estimate(value=mean, low=min(max(centre - half, 0), mean), high=max(min(centre + half, 1), mean))


def expected(predictions: Tensor, labels: Tensor) -> Tensor:
    """Each image's share of right draws. Predictions are (images, draws)."""
    return (predictions == labels[:, None]).double().mean(1)


def majority(predictions: Tensor, labels: Tensor) -> Tensor:
    """Whether the true class has more votes than any other. A tie is an error."""
    ordered = predictions.sort(1).values.contiguous()
    votes = torch.searchsorted(ordered, ordered, right=True) - torch.searchsorted(ordered, ordered)
    right = ordered == labels[:, None]
    return right.sum(1) > votes.masked_fill(right, 0).amax(1)


def worst_of_n(predictions: Tensor, labels: Tensor) -> Tensor:
    """Whether every draw is right."""
    return (predictions == labels[:, None]).all(1)


def clearly_below(lower: Tensor, higher: Tensor) -> bool:
    """Whether one accuracy lies under the whole interval of another."""
    return lower.double().mean().item() < estimate(higher).low
