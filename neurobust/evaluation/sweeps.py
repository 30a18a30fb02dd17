"""Accuracy as the budget, the number of steps or the noise grows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from neurobust.attacks import BIM, PGD, GaussianNoise, Threat
from neurobust.evaluation.corruptions import right_after
from neurobust.evaluation.statistics import estimate
from neurobust.evaluation.worst_case import Stage, WorstCase
from neurobust.report.record import Point

_NOISE_DRAWS = 3


def over_eps(state: WorstCase, budgets: Sequence[float], run: Callable[[WorstCase], object]) -> Iterator[Point]:
    """The whole suite at each budget. A larger budget starts from what the smaller ones found."""
    earlier = state.restarted(0)
    for eps in sorted({*budgets, state.context.threat.eps}) if budgets else []:
        if eps == state.context.threat.eps:
            state.absorb(earlier)
            earlier = state
        else:
            current = state.restarted(eps)
            current.absorb(earlier)
            run(current)
            earlier = current
        yield Point(at=eps, accuracy=estimate(earlier.correct))


def over_steps(state: WorstCase, counts: Sequence[int]) -> Iterator[Point]:
    """The evaluation's first PGD or BIM, or a default PGD, alone at each number of steps."""
    attack = next((o.stage.attack for o in state.outcomes if isinstance(o.stage.attack, PGD | BIM)), PGD())
    for steps in sorted(set(counts)):
        alone = state.restarted(state.context.threat.eps)
        alone.try_attack(Stage(f"{steps} steps", replace(attack, steps=steps)))
        state.absorb(alone)
        yield Point(at=steps, accuracy=estimate(alone.correct))


def over_noise(state: WorstCase, deviations: Sequence[float]) -> Iterator[Point]:
    """Accuracy under Gaussian noise cut to [0, 1], over three draws of it. No budget applies, and no worst case."""
    unbounded = replace(state.context, threat=Threat.parse("linf", 1), targets=None)

    def right(deviation: float) -> Tensor:
        draws = [right_after(unbounded, GaussianNoise(deviation), f"noise {n + 1}") for n in range(_NOISE_DRAWS)]
        return torch.stack(draws).double().mean(0)

    return (Point(at=deviation, accuracy=estimate(right(deviation))) for deviation in sorted(set(deviations)))
