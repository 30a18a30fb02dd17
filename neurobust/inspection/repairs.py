"""A repair: the model's own answers with another backward pass, made of rules and hints."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from neurobust.inspection.annealing import Annealing
from neurobust.inspection.calls import DRAWS, EXPORTS, Call, name_of
from neurobust.inspection.outputs import scores_in
from neurobust.inspection.rewiring import Rewiring, rerouted
from neurobust.inspection.rules import (
    ROUNDING,
    Cut,
    Finite,
    HardStep,
    Iterates,
    Jpeg,
    Loop,
    Opened,
    Quiet,
    RankFilter,
    Rule,
    Saturation,
    Selection,
    Staircase,
    ThroughNumPy,
    Unrolled,
)
from neurobust.inspection.straight_through import straight_through
from neurobust.inspection.target import Target
from neurobust.runtime.devices import uncompiled
from neurobust.runtime.seeds import seeded
from neurobust.threats import Threat

_CALIBRATION_IMAGES = 16
LAST_LAYER, CLASSIFIER, BPDA = "the last layer's scores", "the classifier alone", "BPDA"


@dataclass(frozen=True)
class Repair:
    """With no rules and no hint, it is the model's own gradient.

    Attributes:
        rules: They apply together.
        hint: An objective or another gradient that the model offers, or one of this module's three that any may have.
        annealed: Whether ReLUs and max-pooling get the annealed backward pass too.
        soft_forward: Whether the softened functions are also used going forward, at first wholly and in the end not.
        by_budget: Whether the first softened step is as wide as the budget can move its input. It must be annealed.
    """

    rules: tuple[Rule, ...] = ()
    hint: str | None = None
    annealed: bool = False
    soft_forward: bool = False
    by_budget: bool = False

    def __str__(self) -> str:
        parts = [
            *filter(None, [self.hint]),
            *map(str, self.rules),
            *["annealing"] * self.annealed,
            *["the first as wide as the budget"] * self.by_budget,
            *["a soft forward pass"] * self.soft_forward,
        ]
        return ", ".join(parts) or "the model's own gradient"

    def keeps_logits(self, target: Target) -> bool:
        """Whether it gives the model's own logits, and not other scores."""
        return not self.soft_forward and self.hint not in (LAST_LAYER, CLASSIFIER, *target.hints.objectives)

    def has(self, rule: type[Rule]) -> bool:
        return any(isinstance(each, rule) for each in self.rules)

    @property
    def copies(self) -> bool:
        return any(rule.copies for rule in self.rules)

    def softened(self, factor: float) -> "Repair":
        """The same, with each rule's temperature multiplied."""
        rules: list[Any] = list(self.rules)
        scaled = (
            replace(each, softness=float(f"{each.softness * factor:.1g}")) if hasattr(each, "softness") else each
            for each in rules
        )
        return replace(self, rules=tuple(scaled))

    def as_data(self) -> dict[str, Any]:
        """Plain data, for a job's result."""
        return vars(self) | {"rules": [(type(rule).__name__, vars(rule)) for rule in self.rules]}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Repair":
        kinds = {kind.__name__: kind for kind in Rule.__subclasses__()}
        return replace(cls(**data), rules=tuple(kinds[name](**settings) for name, settings in data["rules"]))

    def applied(self, target: Target, annealing: Annealing | None = None) -> Target:
        """The target under this repair."""
        if self.hint == CLASSIFIER:
            classifier = target.model.get_submodule(target.trace.classifier or "")
            bare = replace(target.trace, backward_passes=0)
            target = replace(target, function=lambda x: scores_in(classifier(x.clone()), len(x)), trace=bare)
        elif self.hint == BPDA:
            target = straight_through(target)
        elif self.hint != LAST_LAYER:
            target = target.with_hint(self.hint)
        if not (self.rules or annealing or self.hint == LAST_LAYER):
            return target
        rules = [*self.rules, *filter(None, [annealing])]

        def rewired(images: Tensor) -> Tensor:
            run = Rewiring(rules, target.trace, target.num_classes)
            run.scores = [] if self.hint == LAST_LAYER or self.has(Iterates) else None
            run.by_budget = self.by_budget
            run.blend = self.soft_forward * (annealing.heat if annealing else 1)
            with uncompiled(), run:
                logits = target.function(run.enter(images))
            logits = run.leave(logits)
            if run.scores and (scores := _by_image(run.scores, logits)):
                mean = torch.stack(scores).mean(0)
                return mean if self.hint == LAST_LAYER else rerouted(logits, mean)
            return logits

        def function(images: Tensor) -> Tensor:
            if not images.requires_grad:
                return rewired(images.clone().requires_grad_()) if self.hint == LAST_LAYER else target.function(images)
            if not self.has(Quiet):
                return rewired(images)
            logits = target.function(images.detach())
            with _Quietly():
                quiet = rewired(images)
            return rerouted(logits, quiet) if quiet.requires_grad else logits

        return replace(target, function=function, annealing=annealing, differentiable=True)

    def guide(self, target: Target, images: Tensor, threat: Threat, heat: float = 1.0) -> Target:
        """The target under this repair, and if it is annealed, at temperatures that suit these images and budget."""
        if not self.annealed:
            return self.applied(target)
        annealing, sample = (
            Annealing(heat * threat.norm.annealing_heat),
            images[: min(_CALIBRATION_IMAGES, target.batch_size)],
        )
        guide, seed = self.applied(target, annealing), int(torch.randint(2**31, ()))

        def run(points: Tensor) -> None:
            with seeded(seed, images.device):  # the same draws, so that only the budget shows
                guide(points.requires_grad_())

        annealing.calibrate(run, threat.random_start(sample), threat.random_start(sample))
        return guide


class _Quietly(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, name_of(func), args, kwargs or {})
        return Quiet.median(call) if call.name in DRAWS else call.run()


def _by_image(scores: list[Tensor], logits: Tensor) -> list[Tensor]:
    """Scores of several copies of each image are averaged, in whichever order agrees better with the logits."""
    count, classes = logits.shape

    def agreement(mean: Tensor) -> int:
        return int((mean.argmax(1) == logits.argmax(1)).sum())

    return [
        max(each.view(-1, count, classes).mean(0), each.view(count, -1, classes).mean(1), key=agreement)
        if len(each) > count
        else each
        for each in scores
        if len(each) % count == 0
    ]


def candidates(target: Target, masked: bool = False, anneal: bool = True) -> Iterator[Repair]:
    """The repairs that the trace and the hints suggest, the likeliest first. An ordinary classifier gets none.

    Args:
        masked: Whether the gradient is known to be poor, even if the trace does not show why.
        anneal: Whether repairs that must be annealed may be among them.
    """
    shows = target.trace.shows
    joined: tuple[Rule, ...] = tuple(rule() for rule in (Finite, Cut) if shows(rule))
    if shows(Iterates) or not target.differentiable:
        joined = (*joined, Cut()) if Cut() not in joined else joined
    if any(site.custom and site.rule is not Quiet for site in target.trace.sites):
        joined = (*joined, Opened())
    present = [rule for rule in (Saturation, HardStep, Selection) if shows(rule)]
    if any(site.call in ("long", "int", "to", "type", "bucketize") for site in target.trace.sites):
        present = [*dict.fromkeys([*present, Selection])]  # a whole number may index a table
    soft = tuple(rule() for rule in present)
    base = joined + soft
    rounding = (HardStep(0),) if any(site.call in ROUNDING for site in target.trace.sites) else ()
    for hint in (*target.hints.gradients, *target.hints.objectives):
        yield Repair(hint=hint)
        if base:
            yield Repair(joined + rounding, hint)
    if shows(Loop) and not shows(Iterates):
        yield from (Repair((*joined, *rounding, loop)) for loop in (Loop(1), Loop(2), Loop(1, 0.5)))
    if shows(Iterates):
        yield Repair((*joined, *rounding, Iterates()))
        if not target.trace.costly:
            yield Repair((*joined, Unrolled(), *rounding))
    if exports := any(site.call in EXPORTS for site in target.trace.sites):
        yield Repair((Cut(5), *rounding))
    if base:
        yield from (Repair(base), Repair(joined + rounding), Repair(base).softened(1 / 9))
    if exports:  # a twin that does not fit gives the gradient of a repair above, and so never races
        yield from (Repair((*joined, *rounding, twin())) for twin in (Jpeg, RankFilter, ThroughNumPy))
    if any(site.call in Staircase.calls for site in target.trace.sites):
        yield Repair((*joined, Staircase(), *rounding))
    if shows(Saturation) or shows(HardStep):
        yield Repair(base, soft_forward=True).softened(1 / 9)
    if present and anneal:
        yield Repair(base, annealed=True, by_budget=True)
    if joined and present:  # the model's own `detach` may be a straight-through estimator
        yield Repair(soft)
    if shows(Saturation):
        yield Repair((*joined, *rounding, Saturation(0)))
    if target.trace.draw_sizes and not (shows(Loop) or target.hints.gradients):
        yield Repair((*base, Quiet()))
    if base or masked or target.hints.objectives:
        yield Repair(hint=BPDA)
    if base:
        yield Repair(joined + rounding, LAST_LAYER)
    if target.trace.classifier and base and not target.hints.objectives:
        yield Repair(hint=CLASSIFIER)
