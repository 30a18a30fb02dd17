"""A quick look at whether a model's gradient can be trusted, and at what it may hide."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from neurobust.attacks import BranchSearch, PixelFlips, Target, Threat, losses
from neurobust.attacks.losses import untargeted
from neurobust.inspection.context import Context
from neurobust.inspection.hard_step import find_hard_step
from neurobust.inspection.rules import Cut, HardStep, Saturation
from neurobust.runtime.seeds import seeded

PROBE_DRAWS = 8
_LINEAR = 0.25


@dataclass(frozen=True)
class Probe:
    """Measurements at random points within the budget.

    Attributes:
        zero: Share of images whose gradient is zero or missing.
        not_finite: Share of images whose gradient holds NaN or infinity.
        agreement: Median cosine between two independent gradient estimates. 1 for a deterministic model.
        linearity: Median gain in loss over a short step along the gradient, as a share of the gain it predicts.
            A deep network bends within an attack's step, so a much shorter one is tried if that fails.
    """

    zero: float
    not_finite: float
    agreement: float
    linearity: float

    @property
    def missing(self) -> bool:
        return self.zero > 0.25 or self.not_finite > 0

    @property
    def noisy(self) -> bool:
        return not self.missing and self.agreement < 0.3

    @property
    def misleading(self) -> bool:
        return not self.missing and not self.noisy and self.linearity < _LINEAR

    @property
    def informative(self) -> bool:
        return not (self.missing or self.noisy or self.misleading)


def measure(target: Target, images: Tensor, labels: Tensor, threat: Threat) -> dict[str, float]:
    """The fields of a Probe."""
    threat = threat if threat.eps else Threat.parse(threat.norm, None)
    points, loss = threat.scaled(0.5).random_start(images), untargeted(labels)
    seed = int(torch.randint(2**31, ()))
    with seeded(seed, images.device):
        before, gradient = target.gradient(points, loss, PROBE_DRAWS)
    second = target.gradient(points, loss, PROBE_DRAWS)[1] if target.random else gradient
    zero, not_finite = (gradient == 0).flatten(1).all(1), ~gradient.isfinite().flatten(1).all(1)
    gradient, second = gradient.nan_to_num(0, 0, 0), second.nan_to_num(0, 0, 0)

    def linearity(share: float) -> float:
        short = replace(threat, eps=share * min(threat.eps, threat.norm.usual_eps))
        moved = short.project(points + short.step(gradient), points)
        with seeded(seed, images.device):  # the same draws, so that their noise cancels
            after = target.logits(moved, PROBE_DRAWS)
        gained = (losses.log_odds(after, labels) - losses.log_odds(before, labels)).mean(0)
        return (gained / (gradient * (moved - points)).flatten(1).sum(1)).nan_to_num(0, 0, 0).median().item()

    cosines = F.cosine_similarity(gradient.flatten(1).cpu().double(), second.flatten(1).cpu().double(), eps=1e-60)
    return {
        "zero": zero.float().mean().item(),
        "not_finite": not_finite.float().mean().item(),
        "agreement": cosines.median().item(),
        "linearity": usual if (usual := linearity(1 / 8)) >= _LINEAR or target.random else linearity(1 / 64),
    }


def run_probe(context: Context, name: str = "probe", target: Target | None = None) -> Probe:
    """Probes the context's model, or a stand-in for it, on the first few images."""
    count = 4 if context.target.trace.costly else 12 if context.target.random else 32
    indices = context.company_of(torch.arange(1))[:count]
    target = replace(
        target or context.target, company=None if context.target.trace.costly else context.target_for(indices).company
    )
    return Probe(**context.work.once(name, lambda: measure(target, *context.take(indices), context.threat)))


def discrete_attacks(context: Context) -> dict[str, BranchSearch | PixelFlips]:
    """An attack for each hard part of the model: a choice that it offers, and a step in it or in an objective."""
    target, (sample, _) = context.target, context.take(torch.arange(1))
    suspect = any(map(target.trace.shows, (HardStep, Saturation, Cut))) or target.trace.calls < 4
    sources = [None, *target.hints.objectives] if suspect and not target.trace.backward_passes else []

    def with_a_step() -> list[str | None]:
        return [name for name in sources if find_hard_step(target.with_hint(name), sample) is not None]

    found: dict[str, BranchSearch | PixelFlips] = {}
    for module in target.hints.choices:
        found["Branch search" + (f": {module}" if found else "")] = BranchSearch(module=module)
    for name in context.work.once("probe for hard steps", with_a_step):
        found["Pixel flips" + (f": {name}" if name else "")] = PixelFlips(objective=name)
    return found
