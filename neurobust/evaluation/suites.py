"""The named suites. A suite yields one stage at a time, and may look at what the earlier ones left."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from neurobust.attacks import BPDA, PGD, Adaptive, AdaptiveBPDA, Attack, Distilled, Square, Threat
from neurobust.errors import InputError
from neurobust.evaluation.masking import outdone
from neurobust.evaluation.probe import Probe, discrete_attacks, run_probe
from neurobust.evaluation.protocols import PROTOCOLS
from neurobust.evaluation.worst_case import Stage, WorstCase
from neurobust.inspection.straight_through import straight_through
from neurobust.runtime.settings import require

Suite = Callable[[WorstCase, Probe, float], Iterator[Stage]]


def _nearest(unbroken: Tensor) -> Tensor:
    return unbroken[: max(math.ceil(len(unbroken) / 8), 16)]


def _on_unbroken(
    state: WorstCase, name: str, attack: Attack, choose: Callable[[Tensor], Tensor] = Tensor.clone
) -> Iterator[Stage]:
    if len(left := state.unbroken()) and isinstance(state.context.threat.norm, attack.norms):
        yield Stage(name, attack, choose(left))


def _scaled(effort: float, count: float) -> int:
    return math.ceil(count * effort)


def white_box(state: WorstCase, probe: Probe, effort: float) -> Iterator[Stage]:
    """The audit's first stages: all that look inside the model."""
    target, scaled, on_unbroken = state.context.target, partial(_scaled, effort), partial(_on_unbroken, state)

    def draws_for(gradient: Probe) -> int:
        return 2 if gradient.agreement > 0.95 else 8

    if probe.informative:
        yield from on_unbroken("PGD", PGD(max(scaled(30), 20), draws_for(probe)))  # cheap, and does most of the work
    elif probe.zero + probe.not_finite < 1:
        yield from on_unbroken("PGD", PGD(scaled(10), 4))  # little is expected; it shows what the masking is worth

    objectives = target.hints.objectives
    for name in objectives:
        yield from on_unbroken(f"Adaptive: {name}", Adaptive(name, PGD(scaled(40), 4, targets=2)))
    brief = PGD(max(scaled(20), 5), 2)  # another gradient of the same logits does its work in few steps, or not at all
    for name in target.hints.gradients:
        yield from on_unbroken(f"Adaptive: {name}", Adaptive(name, brief))
        if objectives or probe.missing:
            yield from on_unbroken(f"BPDA: {name}", AdaptiveBPDA(name, brief))
    discrete = discrete_attacks(state.context)
    # Behind a hard part, the model's logits do not show which classes are near, so each objective also picks its own.
    for name in objectives if discrete else ():
        yield from on_unbroken(f"Adaptive: {name}, untargeted", Adaptive(name, PGD(scaled(40), 4, loss="margin")))
    for name, attack in discrete.items():
        yield from on_unbroken(name, replace(attack, steps=scaled(attack.steps)))
    if objectives or not probe.informative:
        through = run_probe(state.context, "probe of BPDA", straight_through(target))
        if not (through.missing or through.noisy):
            yield from on_unbroken("BPDA", BPDA(PGD(scaled(40), draws_for(through), targets=2)))

    if probe.informative:
        yield from on_unbroken("Targeted PGD", PGD(scaled(20), draws_for(probe), targets=3))
        yield from on_unbroken("Long targeted PGD, nearest", PGD(scaled(100), draws_for(probe), targets=5), _nearest)


def audit(state: WorstCase, probe: Probe, effort: float) -> Iterator[Stage]:
    """Spends its budget where the probe says, and only on images that are unbroken."""
    target, scaled, on_unbroken = state.context.target, partial(_scaled, effort), partial(_on_unbroken, state)
    yield from white_box(state, probe, effort)

    def distil() -> Iterator[Stage]:
        queries = min(max(400 * len(state.unbroken()), 10_000), 400_000)
        yield from on_unbroken("Distilled surrogate", Distilled(scaled(queries)))

    if probe.noisy:
        # Queries of a chaotic model tell little, so Square must show on a few images that it earns more.
        yield from distil()
        before = state.correct
        yield from on_unbroken("Square, nearest", Square(scaled(150)), lambda left: left[:16])
        if len(state.unbroken()) and (before - state.correct).sum() > 4:
            yield from on_unbroken("Square", Square(scaled(1000)))
        return
    yield from on_unbroken("Square", Square(scaled(500)))
    if not probe.informative or outdone(state):
        yield from on_unbroken("Long Square", Square(scaled(5000)))
    elif len(left := state.unbroken()) and isinstance(state.context.threat.norm, Square.norms):
        # Where a gradient attack is stuck, its margin says little about Square's chances, so both get a say.
        by_square = left[state.outcomes[-1].margins[left].argsort(descending=True, stable=True)]
        yield Stage(
            "Long Square, nearest", Square(scaled(5000)), torch.cat([_nearest(left), _nearest(by_square)]).unique()
        )
    if target.random or not probe.informative or outdone(state):
        yield from distil()


def _pgd(state: WorstCase, probe: Probe, effort: float) -> Iterator[Stage]:
    yield Stage("PGD", PGD(steps=_scaled(effort, 20)))


_PLANS: dict[str, Suite] = {"audit": audit, "pgd": _pgd}


def suite_for(attacks: str | Mapping[str, Attack], threat: Threat) -> Suite:
    """The suite of that name, or one that runs each given attack on every image."""
    if not isinstance(attacks, Mapping) and attacks not in (names := [*_PLANS, *PROTOCOLS]):
        raise InputError(f"attacks must be a dict of attacks or one of {', '.join(names)}, not {attacks!r}.")
    if isinstance(attacks, str) and attacks in _PLANS:
        return _PLANS[attacks]
    fixed = PROTOCOLS[attacks] if isinstance(attacks, str) else attacks
    require(Attack, **fixed)
    for attack in fixed.values():
        attack.check(threat)
    return lambda state, probe, effort: (Stage(name, attack) for name, attack in fixed.items())
