"""The audit's gradient attack: PGD under a repair, toward the classes that the plan chooses for each image."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from neurobust.attacks import losses
from neurobust.attacks.ascent import ascend
from neurobust.attacks.base import Attack, Found
from neurobust.inspection.context import Context
from neurobust.inspection.repairs import Repair
from neurobust.inspection.target import Target
from neurobust.threats import Norm, Threat

_JUDGING_DRAWS = 4
_PAIRS_AT_ONCE = 4  # batches


@dataclass(frozen=True)
class Repaired(Attack):
    """Steps fall from one and a half budgets to nothing, as a square.

    Args:
        repair: Gives the gradient.
        steps: Steps in each run.
        targeted: One run toward each of the context's aims, and not one toward any wrong class.
        draws: Draws of a random model for each gradient. Momentum averages over more.
        restarts: Runs toward each class.
        heat: Multiplies the temperatures of an annealed repair.
    """

    norms = (Norm,)
    repair: Repair
    steps: int
    targeted: bool = False
    draws: int = 1
    restarts: int = 1
    heat: float = 1.0

    def perturb(self, target: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        guide = self.repair.guide(target, images, threat, self.heat)
        return self._climb(guide, images, labels, None, threat.random_start(images), threat, None)

    def candidates(self, context: Context, indices: Tensor) -> Found:
        (images, labels), threat, judge = context.take(indices), context.threat, context.target_for(indices)
        if context.aims is None or context.stop_margins is None or threat.eps == 0:
            return super().candidates(context, indices)
        aims, enough = (each[indices].to(images.device) for each in (context.aims, context.stop_margins))
        # A costly model is searched on these images alone. The evaluator judges the result in their company.
        searched = replace(judge, company=None) if judge.trace.costly else judge
        guide, targeted = self.repair.guide(searched, images, threat, self.heat), self.targeted
        rows, columns = torch.where(aims >= 0) if targeted else (torch.arange(len(images)).to(labels),) * 2
        best, best_margin = images.clone(), torch.full_like(enough, -math.inf)
        leads = torch.full_like(aims, -math.inf, dtype=enough.dtype)
        for pairs in torch.arange(len(rows)).to(labels).repeat(self.restarts).split(_PAIRS_AT_ONCE * judge.batch_size):
            if not len(pairs := pairs[best_margin[rows[pairs]] <= enough[rows[pairs]]]):
                continue
            row = rows[pairs]
            start = threat.random_start(images[row])
            stop = enough[row] if self.repair.keeps_logits(judge) and not judge.habits.batch_dependent else None
            found = self._climb(
                guide, images[row], labels[row], aims[row, columns[pairs]] if targeted else None, start, threat, stop
            )
            logits = searched.logits(found, _JUDGING_DRAWS).mean(0)
            lead = logits - logits.gather(1, labels[row, None])
            leads.scatter_reduce_(
                0,
                row[:, None].expand(-1, aims.shape[1]),
                lead.gather(1, aims[row].clamp_min(0)).nan_to_num(math.inf),
                "amax",
            )
            margin = losses.margin(logits, labels[row]).nan_to_num(math.inf)
            best_margin.scatter_reduce_(0, row, margin, "amax")
            (leading,) = torch.where(margin == best_margin[row])
            best[row[leading]] = found[leading]
        return Found(threat.enforce(best, images), leads=leads)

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
        first = 1.0 if guide.random else 1.5
        sizes = [first * (1 - step / self.steps) ** (1 if guide.random else 2) for step in range(self.steps)]
        loss = losses.untargeted(labels) if aims is None else losses.targeted(labels, aims)
        momentum = max(1 - 3 / self.steps, 0.5) if guide.random else 0.25
        return ascend(
            guide, images, labels, threat, loss, start, sizes, self.draws, min(momentum, 0.9), stop, 0.5 * guide.random
        )[0]
