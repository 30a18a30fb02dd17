"""The audit's plan. A stage starts on the images closest to the decision boundary, and goes on while it breaks some."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from neurobust.attacks import PGD, Attack, Distilled, Square
from neurobust.attacks.precision import survives_bfloat16
from neurobust.attacks.race import Lap, anneals, race
from neurobust.attacks.repaired import Repaired
from neurobust.attacks.together import Together
from neurobust.evaluation import rounds
from neurobust.evaluation.probe import Probe, discrete_attacks, run_probe
from neurobust.evaluation.rounds import Round, gaps_of, ranks_of
from neurobust.evaluation.worst_case import Stage, WorstCase
from neurobust.inspection.repairs import Repair

_ON_SURROGATE = PGD(14, draws=4, targets=3, momentum=0.25)
_RACE_IMAGES = 16
_SAMPLE = 24  # the images on which a stage must earn its budget
_LONGEST_IN_BFLOAT16 = 50  # steps. Longer runs are for images so close that its rounding would matter


class Audit:
    """Runs stages on a state.

    Attributes:
        laps: The race of repairs, the best first. Empty if the model's own gradient had no rival.
    """

    def __init__(self, state: WorstCase, probe: Probe, effort: float) -> None:
        self.state, self.probe, self.effort, self.target = state, probe, effort, state.context.target
        self.laps: list[Lap] = []
        self._anneals = self._bfloat16 = False

    def quick(self) -> None:
        """The race, and one run with its winner."""
        self._race()
        self._first_run()

    def white_box(self) -> None:
        """All the stages that look inside the model."""
        self._race()
        self._gradients()

    def whole(self) -> None:
        self._race()
        if chaotic := self.probe.noisy and (not self.laps or self.laps[0].accuracy > 0.25):
            self._distil()  # it does best here, and leaves the others less to do
        trusted = self._gradients(least=chaotic)
        outdone = self._square(trusted)
        stuck = not self.laps or self.laps[0].progress < 0.3
        if (
            not chaotic
            and (outdone or (not trusted and (self.target.random or stuck)))
            and (stuck or not self.target.trace.costly)
        ):
            self._distil()

    def _scaled(self, count: float, least: int = 3) -> int:
        return max(math.ceil(count * self.effort), least)

    def _race(self) -> None:
        context, left = self.state.context, self.state.unbroken()
        left = left[self.state.right[left] >= 0.5]
        if not len(left) or not context.threat.eps:
            return
        left = left[torch.isin(left, context.company_of(left))]
        sample = context.take(left[torch.linspace(0, len(left) - 1, min(_RACE_IMAGES, len(left))).long()])
        target, masked = context.target_for(left), not self.probe.informative

        def run() -> tuple[bool, bool, list[tuple[Any, ...]]]:
            sound = target.trace.costly or anneals(target, sample[0][:4], sample[1][:4], context.threat)
            laps = race(target, *sample, context.threat, masked, sound)
            best, points = laps[0].repair if laps else Repair(), context.threat.random_start(sample[0][:8])
            rough = survives_bfloat16(best.applied(target), points, sample[1][:8])
            return sound, rough, [(lap.repair.as_data(), *lap[1:]) for lap in laps]

        self._anneals, self._bfloat16, laps = context.work.once("race", run)
        self.laps = [Lap(Repair.from_data(repair), *figures) for repair, *figures in laps]

    def _winners(self) -> list[Repair]:
        """The best repair, and those that are not far behind."""
        if not self.laps:
            return [Repair(annealed=self._anneals)]
        winners = [lap.repair for lap in self.laps if lap.progress >= 0.6 * self.laps[0].progress] or [
            self.laps[0].repair
        ]
        kinds = {replace(each, annealed=False): each for each in reversed(winners)}  # each at its better setting
        best, *others = sorted(kinds.values(), key=winners.index)
        others.sort(key=lambda each: best.copies or not each.copies)
        return [best] if self.target.trace.costly else [best, *others[:3]]

    def _first_run(self, least: bool = False) -> None:
        repair = self._winners()[0]
        steps = self._scaled(20 if self.target.random or (self.laps and not self.target.trace.costly) else 8, 8)
        attack = self._in_its_type(Repaired(repair, min(steps, 60)))
        self._while_it_yields(_name("PGD", repair), attack, _SAMPLE if least else None)

    def _gradients(self, least: bool = False) -> bool:
        """Runs the gradient attacks, and says whether the best gradient describes the model."""
        self._first_run(least)
        if not len(self.state.unbroken()):
            return True
        best, *others = self._winners()
        for repair in list(others) if not least or self._gained(best) else ():
            before, count = self.state.margins.mean(1), len(self.state.outcomes)
            self._while_it_yields(_name("PGD", repair), Repaired(repair, self._scaled(20)))
            after = self.state.outcomes[-1].margins if len(self.state.outcomes) > count else before
            if (after > before).sum() > 1.5 * (after < before).sum():  # more images say more than the race could
                best, others = repair, [best, *(each for each in others if each != repair)]
        plain = replace(best, annealed=False)
        probe = self.probe
        if plain != Repair():
            probe = run_probe(self.state.context, "probe of the repair", plain.applied(self.target))
        trusted = probe.informative and not self.target.random and best.keeps_logits(self.target)
        for name, attack in discrete_attacks(self.state.context).items():
            self._while_it_yields(name, replace(attack, steps=self._scaled(attack.steps)))
        state, costly, left = self.state, self.target.trace.costly, self.state.unbroken()
        graded = (state.leads.amax(1) > state.clean_leads.amax(1))[left].float().mean() > 0.5  # unlike a count of votes
        if least and not self._gained(best):
            return trusted
        if self.target.habits.batch_dependent and not costly:
            self._together(replace(best, annealed=self._anneals))
        elif not graded or (costly and (self.target.random or self.target.habits.batch_dependent)):
            self._lengthen(best)
        else:
            self._narrow([best, *(each for each in others if each.rules or each.hint)])
        return trusted

    def _gained(self, repair: Repair) -> bool:
        stages = (each for each in self.state.outcomes if getattr(each.stage.attack, "repair", None) == repair)
        return any(each.gains.sum() >= 1 for each in stages)

    def _together(self, repair: Repair) -> None:
        for width in (0.3, 0.15, 0.5):
            attack, everyone = Together(repair, self._scaled(100), width), torch.arange(len(self.state.images))
            if (
                len(self.state.unbroken())
                and not self.state.try_attack(Stage(_name("Whole batches", repair), attack, everyone)).gains.any()
            ):
                break

    def _narrow(self, repairs: list[Repair]) -> None:
        """Successive halving over pairs of an image and a wrong class: the closer, the longer the run."""
        if self.target.random or self.target.trace.costly:
            for turn, each in enumerate(rounds.RANDOM if self.target.random else rounds.COSTLY):
                self._round(repairs[turn % len(repairs)] if turn < 2 else self._leading(repairs), each)
            return
        rough = bool(self.laps) or self.state.context.threat.norm.rugged  # a run then says less about the next
        wider = 2 if rough else 1
        self._round(repairs[0], rounds.OPENING)
        gains, promise = [], math.inf
        for each in rounds.DETERMINISTIC:
            before = gaps_of(self.state)
            gains.append(self._round(repairs[0], replace(each, reach=wider * min(each.reach, promise))))
            # Where longer runs have stopped making progress, only the very closest are worth another.
            if len(gains) > 1 and not rough and len(progress := self._progress(before)):
                promise = 6 * float(progress.quantile(0.9)) + 0.005
        for turn in range(1, 5 if rough else 1):  # rough landscapes go on yielding to new starts
            if not (any(gains[-5:]) or turn < len(repairs)):
                break
            gains += [0, self._round(repairs[turn % len(repairs)], Round(100, 0.5, heat=(0.7, 1.4)[turn % 2]))]

    def _leading(self, repairs: list[Repair]) -> Repair:
        """The one that found most of the unbroken images' worst candidates."""
        used = {each.stage.name: getattr(each.stage.attack, "repair", None) for each in self.state.outcomes}
        finders = [used.get(self.state.found_by[index] or "") for index in self.state.unbroken().tolist()]
        return max(repairs, key=finders.count)

    def _progress(self, before: Tensor) -> Tensor:
        """How much of each gap the latest stage closed, among those that it aimed at."""
        aims = self.state.outcomes[-1].stage.aims
        closed = before - gaps_of(self.state).nan_to_num(posinf=0)
        return closed.new_empty(0) if aims is None else closed[aims & before.isfinite()].clamp_min(0)[:100_000]

    def _round(self, repair: Repair, settings: Round) -> float:
        """Returns its gain."""
        if not (aims := settings.aims(self.state, self.effort)).any():
            return 0
        attack, (images,) = self._in_its_type(settings.attack(repair, self.effort)), torch.where(aims.any(1))
        name = _name(f"{'Continued' if attack.onward else 'Targeted'} PGD, {attack.steps} steps", repair)
        stage = Stage(name, attack, images, aims if attack.targeted else None, attack.compares)
        return float(self.state.try_attack(stage).gains.sum())

    def _in_its_type(self, attack: Repaired) -> Repaired:
        rough = self._bfloat16 and (attack.steps <= _LONGEST_IN_BFLOAT16 or self.target.random)
        return replace(attack, bfloat16=rough and attack.repair == self._winners()[0])

    def _lengthen(self, repair: Repair) -> None:
        """Where margins say little or passes are dear, each longer run must be earned by the one before."""
        costly = self.target.trace.costly
        for steps, classes in ((20, 2), (40, 0)) if costly else ((20, 3), (60, 0), (100, 3), (200, 0)):
            ranks = ranks_of(gaps_of(self.state))
            attack = Repaired(repair, self._scaled(steps), classes > 0, 1 + (steps > 40))
            name = _name(f"{'Targeted ' * (classes > 0)}PGD, {attack.steps} steps", repair)
            gained = self._while_it_yields(
                name, attack, _SAMPLE // (3 if costly else 1), ranks < classes if classes else None
            )
            if not gained and (steps > 20 or costly):
                break

    def _square(self, trusted: bool) -> bool:
        """Whether Square, which has no gradient to be fooled by, does better than the attacks that have."""
        state, slow = self.state, self.target.trace.costly or self.probe.noisy
        if trusted and self.target.trace.costly:  # the few queries that it could afford would tell nothing
            return False
        before, closest = state.margins.mean(1), state.unbroken()[:8]
        queries = self._scaled(40 if slow else 100 if trusted else 400)
        gained = self._while_it_yields("Square", Square(queries), 8 if trusted or slow else _SAMPLE)
        if not state.outcomes or state.outcomes[-1].stage.name != "Square":
            return False
        ahead = (state.outcomes[-1].margins[closest] > before[closest]).sum() > 2 and not self.target.random
        if (outdone := bool(gained or ahead)) or not (trusted or slow or self.target.random):
            self._while_it_yields("Long Square", Square(self._scaled(300 if slow else 5000)), _SAMPLE if outdone else 8)
        return outdone

    def _distil(self) -> None:
        """The surrogate starts small, and doubles its queries while that takes more images."""
        if self.state.right.sum() * self.effort < 1 + 0.02 * len(self.state.images):  # too little is left to pay for it
            return
        most = min(max(100 * len(self.state.unbroken()), 16_000), 400_000) * self.effort
        queries, gain = self._scaled(4000, 500), math.inf
        while queries <= max(most, 500) and gain >= max(1, 0.015 * len(self.state.images) / self.effort):
            attack = Distilled(queries, 1, 7, pgd=_ON_SURROGATE)  # once it is trained, every image is cheap to try
            queries, gain = 2 * queries, self._while_it_yields("Distilled surrogate", attack, None)

    def _while_it_yields(
        self,
        name: str,
        attack: Attack,
        sample: int | None = _SAMPLE,
        aims: Tensor | None = None,
    ) -> float:
        """Runs on a sample, or on all, then on twice as many while the last portion gains. Returns the whole gain."""
        left, total = self.state.unbroken(), 0.0
        size = sample or len(left)
        if not isinstance(self.state.context.threat.norm, attack.norms):
            return total
        if self.target.habits.batch_dependent and not self.target.trace.costly:
            size = max(size, self.target.batch_size)  # a few images cost as much as their whole company
        while len(left):
            size = len(left) if len(left) < 1.5 * size else size
            portion, left = left[:size], left[size:]
            before, outcome = self.state.right, self.state.try_attack(Stage(name, attack, portion, aims))
            gain = float(outcome.gains.sum())
            if self.target.random:  # many small gains, none beyond chance by itself, count too
                gain = max(gain, float((before - outcome.right).sum()))
            if gain < (max(0.75, 0.02 * size) if self.target.random else 0.5):
                break
            total, size = total + gain, 2 * size
        return total


def _name(title: str, repair: Repair) -> str:
    return title if repair == Repair() else f"{title}: {repair}"
