"""Robust accuracy as the budget or the number of steps grows."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from neurobust.attacks import BIM, PGD
from neurobust.evaluation.statistics import estimate
from neurobust.evaluation.worst_case import Stage, WorstCase


def over_eps(state: WorstCase, budgets: Sequence[float], run: Callable[[WorstCase], None]) -> list[dict[str, Any]]:
    """The whole suite at each budget. A larger budget starts from what the smaller ones found."""
    points, earlier = [], state.restarted(0)
    for eps in sorted({*budgets, state.context.threat.eps}) if budgets else []:
        if eps == state.context.threat.eps:
            state.absorb(earlier)
            earlier = state
        else:
            current = state.restarted(eps)
            current.absorb(earlier)
            run(current)
            earlier = current
        points.append({"at": eps, "accuracy": estimate(earlier.correct)})
    return points


def over_steps(state: WorstCase, counts: Sequence[int]) -> list[dict[str, Any]]:
    """The evaluation's first PGD or BIM, or a default PGD, alone at each number of steps."""
    attack = next((o.stage.attack for o in state.outcomes if isinstance(o.stage.attack, PGD | BIM)), PGD())
    points = []
    for steps in sorted(set(counts)):
        alone = state.restarted(state.context.threat.eps)
        alone.try_attack(Stage(f"{steps} steps", replace(attack, steps=steps)))
        state.absorb(alone)
        points.append({"at": steps, "accuracy": estimate(alone.correct)})
    return points
