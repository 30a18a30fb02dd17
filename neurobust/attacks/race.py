"""Races repairs for a few steps on a few images, judged by the true model. A trace cannot tell which will work."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from neurobust.attacks import ascent, losses
from neurobust.attacks.precision import seeded_gradient
from neurobust.attacks.repaired import Repaired
from neurobust.inspection.repairs import Repair, candidates
from neurobust.inspection.target import Target
from neurobust.runtime.seeds import seeded
from neurobust.threats import Threat

_FINALISTS = 3
_CLEAR_LEAD = 0.08
_JUDGING_DRAWS = 8


class Lap(NamedTuple):
    """One repair's run.

    Attributes:
        progress: The mean share of the way to the decision boundary, with a little credit for going beyond it.
        accuracy: The true model's, on the images after the run.
    """

    repair: Repair
    progress: float
    accuracy: float
    images: int
    steps: int


def _usable(repairs: Iterable[Repair], target: Target, images: Tensor, labels: Tensor, threat: Threat) -> list[Repair]:
    """Those that run, leave the logits as they are, and give a gradient that no earlier one gives."""
    usable, gradients = [], list[Tensor]()
    own_logits, own = seeded_gradient(target, images, labels)
    for repair in dict.fromkeys(repairs):
        try:
            guide = repair.guide(target, images, threat)
            logits, gradient = seeded_gradient(guide, images, labels)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # a repair is a guess about someone else's code
            continue
        exact = torch.allclose(logits, own_logits, atol=0.05 * float(own_logits.std()))
        gradient = gradient.nan_to_num(0, 0, 0)
        new = gradient.any() and not any(torch.allclose(gradient, other, 1e-4, 0) for other in (own, *gradients))
        if new and (exact or target.habits.ignores_seeds or not repair.keeps_logits(target)):
            usable.append(repair)
            gradients.append(gradient)
    return usable


def anneals(target: Target, images: Tensor, labels: Tensor, threat: Threat) -> bool:
    """Whether the annealed backward pass runs in this model and, all but cold, is the model's own."""
    points = threat.random_start(images)
    try:
        guide = Repair(annealed=True).guide(target, images, threat, heat=1e-4)
        ascent.anneal(guide, 0, 1)
        own, annealed = (
            seeded_gradient(each, points, labels)[1].nan_to_num(0, 0, 0).flatten() for each in (target, guide)
        )
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return False
    comparable = own.any() and not (target.habits.ignores_seeds or any(candidates(target)))
    return not comparable or bool(
        torch.cosine_similarity(own / own.abs().max(), annealed / own.abs().max(), dim=0) > 0.8
    )


def _lap(
    repair: Repair, steps: int, target: Target, images: Tensor, labels: Tensor, threat: Threat, before: Tensor
) -> Lap:
    with seeded(1, images.device):  # every repair meets the same starts and draws
        found = Repaired(repair, steps).perturb(target, images, labels, threat)
    with seeded(2, images.device):
        logits = target.logits(found, _JUDGING_DRAWS)
    way = (losses.margin(logits, labels).mean(0).nan_to_num(0) - before) / before.abs().clamp_min(
        before.abs().median() / 2 + 1e-30
    )
    wrong = losses.fooled(logits, labels).float().mean(0)
    progress = (way.clamp(-1, 1) + wrong) / 2 + 0.1 * (way - 1).clamp_min(0).div(3).tanh()
    return Lap(repair, float(progress.mean()), 1 - float(wrong.mean()), len(images), steps)


def race(
    target: Target, images: Tensor, labels: Tensor, threat: Threat, masked: bool = False, anneal: bool = True
) -> list[Lap]:
    """The final laps, the best first, among them that of the model's own gradient. None if nothing rivals that."""
    own, costly = Repair(), target.trace.costly
    target = replace(target, company=None) if costly else target
    points = threat.scaled(0.5).random_start(images[:2])
    if not (repairs := _usable(candidates(target, masked, anneal), target, points, labels[:2], threat)):
        return []
    with seeded(2, images.device):
        before = losses.margin(target.logits(images, _JUDGING_DRAWS), labels).mean(0)

    def run(entrants: list[Repair], steps: int, stride: int) -> list[Lap]:
        sample = images[::stride], labels[::stride]
        return _ranked(_lap(repair, steps, target, *sample, threat, before[::stride]) for repair in entrants)

    final = partial(run, steps=6 if costly else 10, stride=1 + costly)
    annealed = anneal and not target.random  # on a random model it helps less surely, and is tried on the winner alone
    repairs = [replace(repair, annealed=annealed or repair.annealed) for repair in repairs]
    if len(repairs) > _FINALISTS:
        heats = run(repairs, 3 if costly else 5, 4 if costly else 2)
        repairs = [
            lap.repair
            for lap in heats[: _FINALISTS - costly]
            if lap is heats[0] or lap.progress > 0.6 * heats[0].progress
        ]
        repairs += [lap.repair for lap in heats if lap.repair.copies and lap.repair not in repairs]
    laps = final([own, *[Repair(annealed=True)] * (annealed and not costly), *repairs])
    if costly or laps[0].accuracy < 0.1:
        return laps
    for _ in range(2):  # the winner's temperature is tuned, by factors of 3
        tried = [lap.repair for lap in laps]
        laps = _ranked([*laps, *final([each for by in (1 / 3, 3) if (each := tried[0].softened(by)) not in tried])])
    return _ranked([*laps, *final([replace(laps[0].repair, annealed=True)] * (anneal and not annealed))])


def _ranked(laps: Iterable[Lap]) -> list[Lap]:
    """Of two that are level, the earlier and simpler stays first."""
    return sorted(laps, key=lambda lap: -round(lap.progress, 2))


def helpful(laps: Sequence[Lap]) -> list[Lap]:
    """The laps that beat the model's own gradient, annealed or not, by more than chance explains."""
    own = max((lap.progress for lap in laps if not (lap.repair.rules or lap.repair.hint)), default=0.0)
    return [lap for lap in laps if lap.progress > own + _CLEAR_LEAD]


def best_gradient(target: Target, images: Tensor, labels: Tensor, threat: Threat) -> Repair:
    """The repair that wins a race on the first images, if it clearly beats the model's own gradient."""
    laps = helpful(race(target, images[:16], labels[:16], threat, anneal=False))
    return laps[0].repair if laps else Repair()
