"""The named suites. A suite yields one stage at a time, and may look at what the earlier ones left."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from neurobust.attacks import BPDA, PGD, Adaptive, AdaptiveBPDA, Attack, AutoAttack, Distilled, Square
from neurobust.attacks.transfer import offered_gradients, offered_objectives, straight_through
from neurobust.errors import InputError
from neurobust.evaluation.masking import outdone
from neurobust.evaluation.probe import Probe, discrete_attacks, probe
from neurobust.evaluation.protocols import PROTOCOLS
from neurobust.evaluation.worst_case import Stage, WorstCase
from neurobust.settings import require

Suite = Callable[[WorstCase, Probe, float], Iterator[Stage]]


def _nearest(standing: Tensor) -> Tensor:
    return standing[: max(math.ceil(len(standing) / 8), 16)]


def _on_standing(
    state: WorstCase, name: str, attack: Attack, choose: Callable[[Tensor], Tensor] = Tensor.clone
) -> Iterator[Stage]:
    if len(left := state.standing()):
        yield Stage(name, attack, choose(left))


def _scaled(effort: float, count: float) -> int:
    return math.ceil(count * effort)


def white_box(state: WorstCase, seen: Probe, effort: float) -> Iterator[Stage]:
    """The audit's first stages: all that look inside the model."""
    target, scaled, on_standing = state.context.target, partial(_scaled, effort), partial(_on_standing, state)

    def draws_for(gradient: Probe) -> int:
        return 2 if gradient.agreement > 0.95 else 8

    if seen.informative:
        yield from on_standing("PGD", PGD(max(scaled(30), 20), draws_for(seen)))  # cheap, and does most of the work
    elif seen.zero + seen.not_finite < 1:
        yield from on_standing("PGD", PGD(scaled(10), 4))  # little is expected; it shows what the masking is worth

    objectives = dict(offered_objectives(target.model))
    for name in objectives:
        yield from on_standing(f"Adaptive: {name}", Adaptive(name, PGD(scaled(40), 4, targets=2)))
    brief = PGD(max(scaled(20), 5), 2)  # another gradient of the same logits does its work in few steps, or not at all
    for name, _ in offered_gradients(target.model):
        yield from on_standing(f"Adaptive: {name}", Adaptive(name, brief))
        if objectives or seen.missing:
            yield from on_standing(f"BPDA: {name}", AdaptiveBPDA(name, brief))
    discrete = discrete_attacks(state.context)
    # Behind a hard part, the model's logits do not show which classes are near, so each objective also picks its own.
    for name in objectives if discrete else ():
        yield from on_standing(f"Adaptive: {name}, untargeted", Adaptive(name, PGD(scaled(40), 4, loss="margin")))
    for name, attack in discrete.items():
        yield from on_standing(name, replace(attack, steps=scaled(attack.steps)))
    if objectives or not seen.informative:
        through = probe(state.context, "probe of BPDA", straight_through(target))
        if not (through.missing or through.noisy):
            yield from on_standing("BPDA", BPDA(PGD(scaled(40), draws_for(through), targets=2)))

    if seen.informative:
        yield from on_standing("Targeted PGD", PGD(scaled(20), draws_for(seen), targets=3))
        yield from on_standing("Long targeted PGD, nearest", PGD(scaled(100), draws_for(seen), targets=5), _nearest)


def audit(state: WorstCase, seen: Probe, effort: float) -> Iterator[Stage]:
    """Spends its budget where the probe says, and only on images that still stand."""
    target, scaled, on_standing = state.context.target, partial(_scaled, effort), partial(_on_standing, state)
    yield from white_box(state, seen, effort)

    def distil() -> Iterator[Stage]:
        queries = min(max(400 * len(state.standing()), 10_000), 400_000)
        yield from on_standing("Distilled surrogate", Distilled(scaled(queries)))

    if seen.noisy:
        # Queries of a chaotic model tell little, so Square must show on a few images that it earns more.
        yield from distil()
        before = state.correct
        yield from on_standing("Square, nearest", Square(scaled(150)), lambda left: left[:16])
        if len(state.standing()) and (before - state.correct).sum() > 4:
            yield from on_standing("Square", Square(scaled(1000)))
        return
    yield from on_standing("Square", Square(scaled(500)))
    if not seen.informative or outdone(state):
        yield from on_standing("Long Square", Square(scaled(5000)))
    elif len(left := state.standing()):
        # Where a gradient attack is stuck, its margin says little about Square's chances, so both get a say.
        by_square = left[state.outcomes[-1].margins[left].argsort(descending=True, stable=True)]
        yield Stage(
            "Long Square, nearest", Square(scaled(5000)), torch.cat([_nearest(left), _nearest(by_square)]).unique()
        )
    if target.random or not seen.informative or outdone(state):
        yield from distil()


def _fixed(attacks: Mapping[str, Attack]) -> Suite:
    return lambda state, seen, effort: (Stage(name, attack) for name, attack in attacks.items())


SUITES: dict[str, Suite] = {
    "audit": audit,
    "pgd": lambda state, seen, effort: iter([Stage("PGD", PGD(steps=math.ceil(20 * effort)))]),
    "autoattack": _fixed({"AutoAttack": AutoAttack("standard")}),
    "autoattack-rand": _fixed({"AutoAttack-rand": AutoAttack("rand")}),
    **{name: _fixed(attacks) for name, attacks in PROTOCOLS.items()},
}


def suite_for(attacks: str | Mapping[str, Attack]) -> Suite:
    """The suite of that name, or one that runs each given attack on every image."""
    if isinstance(attacks, Mapping):
        require(Attack, **attacks)
        return _fixed(attacks)
    if not isinstance(attacks, str) or attacks not in SUITES:
        raise InputError(f"attacks must be a dict of attacks or one of {', '.join(SUITES)}, not {attacks!r}.")
    return SUITES[attacks]
