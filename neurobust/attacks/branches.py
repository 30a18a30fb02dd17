"""A discrete attack on a model that makes a hard choice among branches, which no gradient sees."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from neurobust.attacks import losses
from neurobust.attacks.ascent import ascend, falling_steps, stop_margin
from neurobust.attacks.base import Attack
from neurobust.attacks.losses import untargeted
from neurobust.errors import InputError
from neurobust.inspection.hints import Choice
from neurobust.inspection.target import Target
from neurobust.runtime.settings import at_least
from neurobust.threats import Norm, Threat

_SOFTNESS = 0.03  # of the smooth minima, in budgets


@dataclass(frozen=True)
class BranchSearch(Attack):
    """Tries branches one by one, and seeks an image for which that branch both wins and errs.

    The model must offer its choice through `hard_choice`.

    Args:
        considered: How many of each image's best-scoring branches are ranked, by the budget that they seem to need.
        branches: How many of those are attacked, the cheapest first.
        steps: Gradient steps on each.
        module: The name of the submodule whose choice is attacked. The default is the outermost that offers one.
    """

    norms = (Norm,)
    takes_targets = True
    considered: int = 24
    branches: int = 4
    steps: int = 30
    module: str | None = None

    def __post_init__(self) -> None:
        at_least(1, considered=self.considered, branches=self.branches, steps=self.steps)

    def perturb(self, target: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        if (choice := target.hints.choices.get(self.module or next(iter(target.hints.choices), ""))) is None:
            raise InputError("BranchSearch needs a model that offers a choice through hard_choice.")
        with torch.no_grad():
            likeliest = choice.scores(images).argsort(dim=1, descending=True, stable=True)[:, : self.considered].T
        goals = [_Goal(choice, branch, labels).measured(target, images, threat) for branch in likeliest]
        reaches, nearness = (torch.stack(part) for part in zip(*goals, strict=True))
        enough, best = stop_margin(target, images, labels), images.clone()
        best_margin = losses.margin(target.logits(images, 8), labels).mean(0)
        for rank in nearness.argsort(dim=0, descending=True, stable=True)[: self.branches]:
            if not len(todo := torch.where(best_margin <= enough)[0]):
                break
            goal = _Goal(choice, likeliest[rank[todo], todo], labels[todo])
            found = goal.climb(target, images[todo], reaches[rank[todo], todo], threat, self.steps)
            margin = losses.margin(target.logits(found, 8), labels[todo]).mean(0)
            better = ~(margin <= best_margin[todo])
            best[todo[better]], best_margin[todo[better]] = found[better], margin[better]
        return best


class _Goal(NamedTuple):
    """One branch for each image of a batch. The attack succeeds where its lead and its margin are both positive."""

    choice: Choice
    branch: Tensor
    labels: Tensor

    def lead(self, images: Tensor) -> Tensor:
        return -losses.margin(self.choice.scores(images), self.branch)

    def margin(self, images: Tensor) -> Tensor:
        return losses.margin(self.choice.logits(images, self.branch), self.labels)

    def measured(self, target: Target, images: Tensor, threat: Threat) -> tuple[Tensor, Tensor]:
        """What the whole budget adds to the lead and to the margin, to first order; and the lesser in those units."""
        values, reaches = [], []
        for part in (self.lead, self.margin):
            inputs = images.clone().requires_grad_()
            value = replace(target, function=part)(inputs)
            gradient = torch.zeros_like(images)
            if value.requires_grad:
                gradient = torch.autograd.grad(value.sum(), inputs, materialize_grads=True)[0].nan_to_num(0, 0, 0)
            step = threat.project(images + threat.step(gradient), images) - images
            values.append(value.detach())
            reaches.append((gradient * step).flatten(1).sum(1).clamp_min(1e-12))
        reach = torch.stack(reaches, 1)
        return reach, (torch.stack(values, 1) / reach).amin(1)

    def climb(self, target: Target, images: Tensor, reach: Tensor, threat: Threat, steps: int) -> Tensor:
        """Climbs a smooth minimum of the margin and of the lead over each other branch."""

        def as_logits(x: Tensor) -> Tensor:
            scores = self.choice.scores(x) / reach[:, :1]
            leads = scores.gather(1, self.branch[:, None]) - scores
            slacks = leads.scatter(1, self.branch[:, None], self.margin(x)[:, None] / reach[:, 1:])
            smooth = -_SOFTNESS * (-slacks / _SOFTNESS).logsumexp(1)
            least = slacks.amin(1).detach() + (smooth - smooth.detach())  # the best point is chosen by the true one
            return torch.stack([torch.zeros_like(least), least], 1)

        # One pass holds the whole batch, so that each image stays beside its branch.
        guide, zeros = replace(target, function=as_logits, random=False), torch.zeros_like(self.labels)
        return ascend(guide, images, zeros, threat, untargeted(zeros), images, falling_steps(steps, 0.6), 1, 0.6)[0]
