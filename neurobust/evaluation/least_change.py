"""The `minimal` suite: each image's least change, and what that says at one budget."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from neurobust.attacks.base import Attack, Found
from neurobust.attacks.minimal import LeastChange
from neurobust.data.store import Images
from neurobust.evaluation.audit import Audit
from neurobust.evaluation.per_image import distances_of
from neurobust.evaluation.worst_case import Stage, WorstCase
from neurobust.inspection.context import Context
from neurobust.threats import Norm, per_image

_NAME = "Least change"
_FEW_IMAGES = 20  # fewer than these get more effort, since a pass on them takes nearly as long


class Minimal(Audit):
    """It shares the audit's race of repairs. The search runs once, and a further budget only reads its results."""

    def run(self) -> None:
        state = self.state
        if nearest_of(state) is None:
            self._race_at_the_right_size()
            effort = self.effort * (1 if self.target.trace.costly else max(_FEW_IMAGES / len(state.images), 1))
            nearest = state.context.kept[Minimal] = state.restarted(state.context.threat.diameter(state.images))
            nearest.try_attack(Stage(_NAME, LeastChange(self._winners()[0], effort)))
        cut_to_the_budget(state)

    def _race_at_the_right_size(self) -> None:
        """Which repair wins depends on the budget, and the changes may turn out far from the one that was given."""
        if not (threat := self.state.context.threat).eps:  # no race can be run there
            usual = Minimal(self.state.restarted(threat.norm.usual_eps), self.probe, self.effort)
            usual._race_at_the_right_size()
            self.laps, self._anneals = usual.laps, usual._anneals
            return
        self._race()
        if not self.laps:
            return
        context, left, brief = self.state.context, self.state.unbroken(), LeastChange(self._winners()[0], 0.3)
        few = left[torch.isin(left, context.company_of(left))][:8]
        target, threat = context.target_for(few), context.threat
        size = context.work.once("size", lambda: float(brief.search(target, *context.take(few), threat)[1].median()))
        if size and not 0.5 < (size := min(size, threat.diameter(context.images) / 4)) / threat.eps < 2:
            (again := Minimal(self.state.restarted(size), self.probe, self.effort))._race()
            self.laps = again.laps or self.laps


def nearest_of(state: WorstCase) -> WorstCase | None:
    """If least changes were sought, a state with no budget whose candidates they are."""
    return state.context.kept.get(Minimal)


def cut_to_the_budget(state: WorstCase) -> None:
    """Gives the state the least changes found so far as candidates, once. Its row has the cost of the search."""
    nearest = nearest_of(state)
    if nearest is None or not nearest.outcomes or any(each.stage.name == _NAME for each in state.outcomes):
        return
    outcome = state.try_attack(Stage(_NAME, _AtTheBudget(nearest.images), torch.arange(len(state.images))))
    row = nearest.outcomes[0].row.model_copy(update={"accuracy": outcome.row.accuracy})
    state.outcomes[-1] = replace(outcome, row=row)


def take_closer(state: WorstCase) -> None:
    """Once the state is scored, gives the least changes its draws, and any closer success of another attack."""
    if (nearest := nearest_of(state)) is None:
        return
    nearest.draws = state.draws
    if not state.context.target.habits.batch_dependent:  # where a success holds only in its own company
        closer = distances_of(state) < sizes_of(nearest, distances_of(nearest))
        nearest.adopt(state, torch.where(closer & (state.margins.mean(1) > 0))[0])


def sizes_of(nearest: WorstCase, distances: Tensor) -> Tensor:
    """The distances of its candidates, with infinity for each that does not fool the model."""
    target, withstood = nearest.context.target, (nearest.margins < 0).all(1)
    unsearched = torch.ones_like(withstood)
    for stage in (each.stage for each in nearest.outcomes):
        unsearched[slice(None) if stage.indices is None else stage.indices] = False
    withstood |= unsearched & (nearest.margins.mean(1) < 0)
    # Such a model was fooled in the search, on draws or in a company other than those that have judged since.
    return distances.masked_fill(
        withstood & (distances == 0) if target.random or target.habits.batch_dependent else withstood, math.inf
    )


@dataclass(frozen=True, eq=False)
class _AtTheBudget(Attack):
    """A change that is too large is cut. One that fools a random model on half its draws grows to the whole budget."""

    norms = (Norm,)
    nearest: Images

    def candidates(self, context: Context, indices: Tensor) -> Found:
        images, threat = context.take(indices)[0], context.threat
        found = self.nearest[indices].to(images.device)
        if context.target.random:
            found = images.lerp(found, per_image(threat.eps / threat.norm.size(found - images).clamp_min(1e-12)))
        return Found(threat.enforce(found, images) if threat.eps else images)
