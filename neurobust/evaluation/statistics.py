"""Accuracies with 95% intervals. Images are the independent samples; draws of one image are not."""

import torch
from torch import Tensor

from neurobust.report.record import Estimate


def estimate(correct: Tensor) -> Estimate:
    """The mean of one value in [0, 1] an image."""
    return Estimate.of(correct.double().mean().item(), len(correct))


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
