"""Asks the true model about candidates, in exact float32. The same batch meets the same draws, clean or attacked.

Whether an image is settled, and so needs fewer draws, is never read from the draws that score it. Its score is
therefore unbiased.
"""

import math

import torch
from torch import Tensor

from neurobust.attacks import losses
from neurobust.inspection.context import Context
from neurobust.runtime.devices import exact_float32
from neurobust.runtime.seeds import derive_seed, seeded

CHOOSING_DRAWS = 8
_FEW_DRAWS = 4
_RIVALS = 9
_SURE = 2.5  # standard deviations
_SHARING = 8  # images in one call, if the model draws once for a call; more would widen the error beyond the interval


def _logits(context: Context, purpose: str, images: Tensor, batch: Tensor, draws: int) -> Tensor:
    target, work = context.target_for(batch), context.work
    images, sharing = images.to(work.device), target.habits.shared_draws and target.company is None
    if target.company is not None:  # all candidates stand in their own places, even two that are alike
        places = (batch - context.company_of(batch)[0]).to(work.device)
        images, target = target.company.index_put((places,), images), context.target
    with seeded(derive_seed(work.seed, purpose, int(batch[0])), work.device), exact_float32():
        parts = images.split(_SHARING if sharing and purpose == "scoring" else len(images))
        logits = torch.cat([target.logits(part, draws) for part in parts], 1)
    return (logits[:, places] if context.target.habits.batch_dependent else logits).cpu()


def _margins(logits: Tensor, labels: Tensor) -> Tensor:
    """(images, draws). A tie takes the sign of the model's decision."""
    margins = losses.margin(logits, labels).nan_to_num(math.inf, math.inf)
    return margins.where(margins != 0, torch.where(losses.fooled(logits, labels), 1e-30, -1e-30)).T.clone()


def surely_broken(margins: Tensor) -> Tensor:
    """Whether every choosing draw is wrong, and by so much that another is unlikely to be right."""
    mean, spread = margins.mean(1), margins.std(1, correction=0)
    return (margins > 0).all(1) & ((mean > _SURE * spread) | mean.isinf())


def clean(context: Context, attacked: bool, batch: Tensor) -> tuple[Tensor, ...]:
    """Margins and classes on the choosing draws, the likeliest wrong classes, their leads, and a bound on rounding."""
    images, labels = context.images[batch], context.goals(batch)
    logits = _logits(context, "choosing", images, batch, CHOOSING_DRAWS if attacked else 1)
    margins, predictions = _margins(logits, labels), losses.predictions(logits).T
    mean = logits.mean(0)
    rivals = losses.rivals(mean, labels)[:, : 1 if context.threat.targeted else _RIVALS].clone()
    leads = losses.leads(mean, labels, rivals)
    return margins, predictions, rivals, leads, 1e-3 * logits.std(-1).mean(0)


def choose(context: Context, images: Tensor, batch: Tensor, noise: Tensor) -> tuple[Tensor, Tensor | None]:
    """Margins to choose by, and a deterministic model's classes. An image far from the boundary gets half the draws."""
    labels = context.goals(batch)
    logits = _logits(context, "choosing", images, batch, _FEW_DRAWS)
    first = _margins(logits, labels)
    if not context.target.random:
        return first, losses.predictions(logits).T.clone()
    second, unsure = first.clone(), ~(first.mean(1).abs() > 3 * noise.maximum(first.std(1)))
    if unsure.any():
        more = _logits(context, "choosing again", images[unsure], batch[unsure], CHOOSING_DRAWS - _FEW_DRAWS)
        second[unsure] = _margins(more, labels[unsure])
    return torch.cat([first, second], 1), None


def few_of(draws: int) -> int:
    """The scoring draws of a surely broken image."""
    return next(count for count in range(min(_FEW_DRAWS, draws), draws + 1) if draws % count == 0)


def score(context: Context, images: Tensor, batch: Tensor, draws: int, settled: Tensor | None = None) -> Tensor:
    """Classes on fresh draws, (images, draws). A surely broken image gets a few, each repeated equally often."""
    settled = torch.zeros_like(batch, dtype=torch.bool) if settled is None else settled
    predictions = torch.empty(len(batch), draws, dtype=torch.int64)
    for rows, count in ((settled, few_of(draws)), (~settled, draws)):
        if rows.any():
            logits = _logits(context, "scoring", images[rows], batch[rows], count)
            predictions[rows] = losses.predictions(logits).T.repeat(1, draws // count)
    return predictions
