"""Seeks each image's least change that fools the model."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from neurobust.attacks import losses
from neurobust.attacks.ascent import anneal, heading
from neurobust.attacks.base import Attack
from neurobust.attacks.precision import rounding_error
from neurobust.inspection.repairs import Repair
from neurobust.inspection.target import Loss, Target
from neurobust.threats import Norm, Threat, per_image

_JUDGING_DRAWS = 16
_BISECTIONS = 8
_EXACT_STEPS = 15  # a long run ends with at least so many that are not annealed


@dataclass(frozen=True)
class LeastChange(Attack):
    """PGD in which each image has a budget of its own, which moves at each step to where the margin would be 0.

    A short run finds the size of the change. One more toward each likely class finds the class, and the last and
    longest goes on from the best of those.

    Args:
        repair: Gives the gradient.
        effort: Multiplies the steps. Above 1, it also tries more classes.
    """

    norms = (Norm,)
    takes_targets = True
    repair: Repair
    effort: float = 1.0

    def perturb(self, target: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        return self.search(target, images, labels, threat)[0]

    def search(self, judge: Target, images: Tensor, labels: Tensor, threat: Threat) -> tuple[Tensor, Tensor]:
        """The closest success for each image, and its size: 0 if the clean image is one, infinite if none was found."""
        logits = judge.logits(images, _JUDGING_DRAWS).mean(0)
        found, sizes = images.clone(), images.new_zeros(len(images))
        if len(rows := torch.where(~losses.fooled(logits, labels))[0]):
            search = _Search(judge, images[rows], labels[rows], threat, logits[rows])
            self._run(search, losses.rivals(logits[rows], labels[rows]))
            search.toward_others(images, logits)
            found[rows], sizes[rows] = search.nearest, search.sizes
        return found, sizes

    def _run(self, search: "_Search", rivals: Tensor) -> None:
        root, random, labels = math.sqrt(self.effort), search.judge.random, search.labels
        best = search.run(self.repair, losses.untargeted(labels), search.first_guess(self.repair), 4, 1.0, 0.3)
        start = best._replace(points=search.images)
        for aims in rivals.T[: min(max(round(4 * root), 1), 9)] if not search.threat.targeted else ():
            loss, steps = losses.targeted(labels, aims), round(2 * root + 0.6)
            # A very short run has no time to settle on a budget, so those are compared at one.
            best = best.or_better(search.run(self.repair, loss, start, steps, 0.1 * (steps > 4), 0.0))
        steps = max(round((60 if random else 23) * min(self.effort, 2 * root - 1 if root > 1 else 1)), 8)
        last = search.run(self.repair, lambda z, index: losses.soft_margin(z, labels[index]), best, steps, 0.25, 0.003)
        search.along(last.points, 5 if random else 2)


class _Place(NamedTuple):
    """Where a run ended, and the budget at which it expects each image's margin to be 0."""

    points: Tensor
    budgets: Tensor

    def or_better(self, other: "_Place") -> "_Place":
        better = other.budgets < self.budgets
        return _Place(torch.where(per_image(better), other.points, self.points), self.budgets.minimum(other.budgets))


class _Search:
    """Runs on images that the model withstands. It keeps each one's closest success in `nearest` and `sizes`."""

    def __init__(self, judge: Target, images: Tensor, labels: Tensor, threat: Threat, logits: Tensor) -> None:
        self.judge, self.images, self.labels, self.threat = judge, images, labels, threat
        self.nearest, self.sizes = images.clone(), images.new_full((len(images),), math.inf)
        self._clean, self._most = losses.margin(logits, labels), threat.diameter(images)
        self._enough = 2e-5 * logits.std(-1) + rounding_error(judge, images)  # so that no other batch undoes a success

    def first_guess(self, repair: Repair) -> _Place:
        """One step to the decision boundary of the model made linear."""
        norm, loss = self.threat.norm, losses.untargeted(self.labels)
        gradient = repair.applied(self.judge).gradient(self.images, loss, 4)[1].nan_to_num(0, 0, 0)
        slope = (gradient * norm.steepest(gradient)).flatten(1).sum(1)
        budgets = ((self._enough - self._clean) / slope.clamp_min(1e-30)).clamp(
            1e-6, min(self._most, 32 * norm.usual_eps) / 4
        )
        return _Place(
            self.threat.project(self.images + norm.step(gradient, per_image(budgets)), self.images, budgets), budgets
        )

    def run(self, repair: Repair, loss: Loss, start: _Place, steps: int, first: float, last: float) -> _Place:
        """In one step, a budget changes by at most a share that falls from `first` to `last`."""
        (x, budgets), threat, random = start, self.threat, self.judge.random
        guide = repair.guide(self.judge, self.images, replace(threat, eps=float(budgets.median())))
        velocity, annealed = torch.zeros_like(x), max(steps - _EXACT_STEPS, min(steps, 8))
        stride = 0.5 if 8 < steps < 2 * _EXACT_STEPS else 1.0  # such a run has the steps to refine, but not to explore
        # Toward a target, the best point lies on a ridge where several classes are level, and short steps stall there.
        stride, momentum = (1.0, 0.4) if threat.targeted else (stride, 0.1)
        for step in range(steps + 1):
            anneal(guide, step, annealed)
            point, left = threat.rounded(x, self.images, budgets), 1 - step / steps
            if step < steps:
                logits, gradient = guide.gradient(point, loss, 2)
            if step == steps or not repair.keeps_logits(self.judge):
                logits = self.judge.logits(point, 4)
            margins = self._margins(point, logits, trusted=not random)
            if step:
                most = 1 + last + (first - last) * left**2 if step < steps else 2
                factors = (
                    self._factors(margins)
                    .clamp_min(1 / most)
                    .minimum(torch.where(self._lost(margins), max(most, 1.3), most))
                )
                budgets = (budgets * factors ** (0.5 if random else 1)).clamp_max(self._most)
            if step < steps:
                direction = threat.norm.step(
                    heading(velocity, gradient, x, 0.8 if random else momentum), per_image(budgets)
                )
                x = threat.project(x + (stride * left**1.5 + 0.01) * direction, self.images, budgets)
        return _Place(x, budgets)

    def along(self, points: Tensor, tries: int) -> None:
        """Scales each change to where the margin is 0, by secants."""
        for _ in range(tries):
            budgets = self.threat.norm.size(points - self.images)
            point = self.threat.rounded(points, self.images, budgets)
            factors = self._factors(self._margins(point, self.judge.logits(point, _JUDGING_DRAWS)))
            points = self.images.lerp(points, per_image(factors.clamp(0.8, 1.25) * 1.0002)).clamp(0, 1)

    def toward_others(self, others: Tensor, logits: Tensor) -> None:
        """Where nothing was found, bisects the way to the closest other image whose class would be a success."""
        if self.sizes.isfinite().all():
            return
        fools = losses.fooled(logits[:, None].expand(-1, len(self.labels), -1), self.labels).T
        far = others[torch.cdist(self.images.flatten(1), others.flatten(1)).masked_fill(~fools, math.inf).argmin(1)]
        near, anywhere = self.images, replace(self.threat, eps=self._most)
        for share in (1, *[0.5] * _BISECTIONS):
            point = anywhere.rounded(near.lerp(far, share), self.images)
            wrong = per_image(self._margins(point, self.judge.logits(point, _JUDGING_DRAWS)) > 0)
            near, far = torch.where(wrong, near, point), torch.where(wrong, point, far)

    def _margins(self, points: Tensor, logits: Tensor, trusted: bool = True) -> Tensor:
        """The mean margins. If `trusted`, the points that succeed are kept."""
        margins = losses.margin(logits, self.labels).mean(0).nan_to_num(math.inf)
        if trusted:
            sizes = torch.where(margins > self._enough, self.threat.norm.size(points - self.images), math.inf)
            self.nearest = torch.where(per_image(sizes < self.sizes), points, self.nearest)
            self.sizes = sizes.minimum(self.sizes)
        return margins

    def _factors(self, margins: Tensor) -> Tensor:
        """What each change must be multiplied by, if the margin grows in proportion to it."""
        return (2 * self._enough - self._clean) / (margins - self._clean).clamp_min(1e-30)

    def _lost(self, margins: Tensor) -> Tensor:
        """The images that are still far from their first success. Their budgets must stay free to grow."""
        return self.sizes.isinf() & (self._factors(margins) > 1.5)
