"""The audit's gradient attack: PGD under a repair, toward the classes that the plan chooses for each image."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from neurobust.attacks import losses
from neurobust.attacks.ascent import ascend
from neurobust.attacks.base import Attack, Found
from neurobust.attacks.precision import rounding_error
from neurobust.inspection.context import Context
from neurobust.inspection.repairs import Repair
from neurobust.inspection.target import Target
from neurobust.threats import Norm, Threat

_PAIRS_AT_ONCE = 4  # batches
_ONWARD_STEP = 0.4  # of the usual first step


@dataclass(frozen=True)
class Repaired(Attack):
    """Steps fall to nothing: from one and a half budgets as a square, or on a random model from one, evenly.

    Args:
        repair: Gives the gradient.
        steps: Steps in each run.
        targeted: One run toward each of the context's aims, and not one toward any wrong class.
        draws: Draws of a random model for each gradient. Momentum averages over more.
        restarts: Runs toward each class.
        heat: Multiplies the temperatures of an annealed repair.
        onward: Goes on from the worst candidate so far, in smaller steps, and not from a random start.
        bfloat16: Searches in that type. The runs are compared in float32.
    """

    norms = (Norm,)
    takes_targets = True
    repair: Repair
    steps: int
    targeted: bool = False
    draws: int = 1
    restarts: int = 1
    heat: float = 1.0
    onward: bool = False
    bfloat16: bool = False

    @property
    def compares(self) -> bool:
        """Whether, on a random model, it spends draws on ranking its runs against the worst candidate so far."""
        return self.steps > 20

    def perturb(self, target: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        guide = self.repair.guide(target, images, threat, self.heat)
        return self._climb(guide, images, labels, None, threat.random_start(images), threat, None)

    def candidates(self, context: Context, indices: Tensor) -> Found:
        (images, labels), threat, judge = context.take(indices), context.threat, context.target_for(indices)
        if context.aims is None or context.stop_margins is None or context.worst is None or threat.eps == 0:
            return super().candidates(context, indices)
        aims, enough, worst = (
            each[indices].to(images.device) for each in (context.aims, context.stop_margins, context.worst)
        )
        stops = self.repair.keeps_logits(judge) and not judge.habits.batch_dependent
        # A costly model is searched on these images alone. The evaluator judges the result in their company.
        judge = replace(judge, company=None) if judge.trace.costly else judge
        searched = replace(judge, bfloat16=self.bfloat16)
        guide = self.repair.guide(searched, images, threat, self.heat)
        enough = enough + rounding_error(searched, images)
        best = _Best(judge, images, labels, aims, draws=min(max(self.steps // 3, 4), 32))
        if judge.random and self.compares:
            best.offer(torch.arange(len(images), device=images.device), worst, incumbent=True)
        rows, columns = torch.where(aims >= 0) if self.targeted else (torch.arange(len(images)).to(labels),) * 2
        for pairs in torch.arange(len(rows)).to(labels).repeat(self.restarts).split(_PAIRS_AT_ONCE * judge.batch_size):
            if not len(pairs := pairs[best.margins[rows[pairs]] <= enough[rows[pairs]]]):
                continue
            row = rows[pairs]
            start = worst[row] if self.onward else threat.random_start(images[row])
            classes, stop = aims[row, columns[pairs]] if self.targeted else None, enough[row] if stops else None
            best.offer(row, self._climb(guide, images[row], labels[row], classes, start, threat, stop))
        return Found(threat.enforce(best.images, images), leads=best.leads)

    def _climb(
        self,
        guide: Target,
        images: Tensor,
        labels: Tensor,
        aims: Tensor | None,
        start: Tensor,
        threat: Threat,
        stop: Tensor | None,
    ) -> Tensor:
        first, power, momentum = (1.0, 1, min(max(1 - 3 / self.steps, 0.5), 0.95)) if guide.random else (1.5, 2, 0.25)
        first *= _ONWARD_STEP if self.onward else 1
        sizes = [first * (1 - step / self.steps) ** power for step in range(self.steps)]
        loss = losses.untargeted(labels) if aims is None else losses.targeted(labels, aims)
        return ascend(guide, images, labels, threat, loss, start, sizes, self.draws, momentum, stop, guide.random)[0]


class _Best:
    """Each image's best run so far by the true model, and the largest lead that any run gave each of its aims."""

    def __init__(self, judge: Target, images: Tensor, labels: Tensor, aims: Tensor, draws: int) -> None:
        self._judge, self._labels, self._aims, self._draws = judge, labels, aims.clamp_min(0), draws
        self.images, self.margins = images.clone(), torch.full_like(labels, -math.inf, dtype=images.dtype)
        self.leads = torch.full_like(aims, -math.inf, dtype=images.dtype)

    def offer(self, rows: Tensor, found: Tensor, incumbent: bool = False) -> None:
        logits, labels = self._judge.logits(found, self._draws), self._labels[rows]
        if not incumbent:
            leads = losses.leads(logits.mean(0), labels, self._aims[rows]).nan_to_num(math.inf)
            self.leads.scatter_reduce_(0, rows[:, None].expand_as(leads), leads, "amax")
        margins = losses.margin(logits, labels).mean(0).nan_to_num(math.inf)
        self.margins.scatter_reduce_(0, rows, margins, "amax")
        (leading,) = torch.where(margins == self.margins[rows])
        self.images[rows[leading]] = found[leading]
