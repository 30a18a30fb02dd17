"""What attacks climb. Logits are (..., images, classes), and each loss is positive about where the model errs.

A label of 0 or more is the class that the attack must leave. In a targeted threat it is `aimed_at` the class that the
attack must reach, and so is negative. Every function here takes both.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from neurobust.inspection.target import Loss
from neurobust.threats import aimed_at


def _pick(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.gather(-1, classes.expand(logits.shape[:-1])[..., None])[..., 0]


def _without(logits: Tensor, classes: Tensor) -> Tensor:
    return logits.scatter(-1, classes.expand(logits.shape[:-1])[..., None], -math.inf)


def _against_the_rest(logits: Tensor, labels: Tensor, pool: Callable[[Tensor, int], Tensor]) -> Tensor:
    classes = labels.maximum(aimed_at(labels))
    lead = pool(_without(logits, classes), -1) - _pick(logits, classes)
    return torch.where(labels < 0, -lead, lead)


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The best wrong logit minus the true one. Toward a target, the target's logit minus the best other."""
    return _against_the_rest(logits, labels, torch.amax)


def log_odds(logits: Tensor, labels: Tensor) -> Tensor:
    """log (1 - p_y) / p_y. Its gradient points the way cross-entropy's does, but never underflows to zero."""
    return _against_the_rest(logits, labels, torch.logsumexp)


def soft_margin(logits: Tensor, labels: Tensor) -> Tensor:
    """The log odds at a temperature that falls with the margin, so that it sees every class that is about level."""
    temperature = margin(logits.detach(), labels).abs().clamp_min(1e-30) / 2 + 1e-3 * logits.detach().std(-1)
    return temperature * log_odds(logits / temperature[..., None], labels)


def toward(logits: Tensor, labels: Tensor, targets: Tensor) -> Tensor:
    """z_t - z_y."""
    return _pick(logits, targets) - _pick(logits, labels)


def rivals(logits: Tensor, labels: Tensor) -> Tensor:
    """The wrong classes of each image, likeliest first. Where there is a target, each of them is that."""
    ranked = _without(logits, labels.clamp_min(0)).argsort(dim=-1, descending=True, stable=True)[..., :-1]
    return torch.where(labels[:, None] < 0, aimed_at(labels)[:, None], ranked)


def leads(logits: Tensor, labels: Tensor, classes: Tensor) -> Tensor:
    """How far each of an image's `rivals` is ahead of the true class, or of all others if it is the target."""
    ahead = logits.gather(1, classes) - _pick(logits, labels.clamp_min(0))[:, None]
    return torch.where(labels[:, None] < 0, margin(logits, labels)[:, None], ahead)


def fooled(logits: Tensor, labels: Tensor) -> Tensor:
    """Whether the attack has succeeded."""
    chosen = predictions(logits)
    return torch.where(labels < 0, chosen == aimed_at(labels), chosen != labels)


def predictions(logits: Tensor) -> Tensor:
    """The chosen class, or -1 where a logit is NaN."""
    return torch.where(logits.isnan().any(-1), -1, logits.argmax(-1))


def untargeted(labels: Tensor, loss: str = "log_odds") -> Loss:
    """A loss for `Target.gradient` that rises as the model errs on these labels: `log_odds` or `margin`."""
    function = log_odds if loss == "log_odds" else margin
    return lambda logits, index: function(logits, labels[index])


def targeted(labels: Tensor, targets: Tensor) -> Loss:
    if (labels < 0).any():
        return lambda logits, index: soft_margin(logits, labels[index])
    return lambda logits, index: toward(logits, labels[index], targets[index])
