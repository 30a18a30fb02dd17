"""What attacks climb. Logits are (..., images, classes), and each loss is positive about where the model errs."""

import math

import torch
from torch import Tensor

from neurobust.inspection.target import Loss


def _pick(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(-1, classes.expand(logits.shape[:-1])[..., None])[..., 0]


def _without(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.scatter(-1, classes.expand(logits.shape[:-1])[..., None], -math.inf)


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """max_{k != y} z_k - z_y."""
    return _without(logits, labels).amax(-1) - _pick(logits, labels)


def log_odds(logits: Tensor, labels: Tensor) -> Tensor:
    """log (1 - p_y) / p_y. Its gradient points the way cross-entropy's does, but never underflows to zero."""
    return _without(logits, labels).logsumexp(-1) - _pick(logits, labels)


def toward(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """z_t - z_y."""
    return _pick(logits, targets) - _pick(logits, labels)


def rivals(logits: Tensor, labels: Tensor) -> Tensor:
    """The wrong classes of each image, likeliest first."""
    return _without(logits, labels).argsort(dim=-1, descending=True, stable=True)[..., :-1]


def predictions(logits: Tensor) -> Tensor:
    """The chosen class, or -1 where a logit is NaN."""
    return torch.where(logits.isnan().any(-1), -1, logits.argmax(-1))


def untargeted(labels: Tensor, loss: str = "log_odds") -> Loss:
    function = log_odds if loss == "log_odds" else margin
    return lambda logits, index: function(logits, labels[index])


def targeted(labels: Tensor, targets: Tensor) -> Loss:
    return lambda logits, index: toward(logits, labels[index], targets[index])
