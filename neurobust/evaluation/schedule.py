"""The order of an evaluation's work, and what is left of it under a time limit or after Ctrl-C."""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
from tqdm.auto import tqdm

from neurobust.attacks import FGSM, PGD
from neurobust.attacks.race import Lap
from neurobust.evaluation import judging, sweeps
from neurobust.evaluation.findings import findings_for
from neurobust.evaluation.forecast import Forecast, Speed, forecast, measure_speed, scoring_passes
from neurobust.evaluation.least_change import cut_to_the_budget, take_closer
from neurobust.evaluation.probe import Probe, run_probe
from neurobust.evaluation.suites import Suite
from neurobust.evaluation.worst_case import Stage, WorstCase
from neurobust.inspection.context import Context
from neurobust.report.record import Finding, Point
from neurobust.report.tables import images_counted

_AFTER_CTRL_C = 15  # seconds of scoring
_WORTH_SAYING = 3  # seconds
_LEAST_EFFORT = 0.1


@dataclass
class Schedule:
    """What `evaluate` was asked to run. Call `plan`, and then `run` inside `showing`.

    Attributes:
        curves: The finished points of each sweep.
        notes: What the time limit or Ctrl-C changed.
    """

    suite: Suite
    effort: float
    draws: int
    budgets: Sequence[float]
    steps: Sequence[int]
    deviations: Sequence[float]
    curves: dict[str, list[Point]] = field(default_factory=lambda: {"steps": [], "eps": [], "noise": []})
    notes: list[str] = field(default_factory=list)
    _speed: Speed | None = None
    _forecast: Forecast = field(default_factory=lambda: Forecast(0))
    _seconds: float = 0

    def plan(self, context: Context, count: int, reading: float) -> int:
        """Says how long `count` images will take, each read in `reading` seconds. Returns how many the time allows."""
        work, clock, random = context.work, context.work.clock, context.target.random
        if not work.agreed(work.progress or clock.limit < math.inf):
            return count
        speed = self._speed = measure_speed(context)
        # Choosing and scoring an image once, and giving it the cheapest attack.
        passes = (judging.CHOOSING_DRAWS + 1 if random else 1) * (1 + bool(self.suite.attacks))
        least = reading + passes * speed.forward + bool(self.suite.attacks) * speed.gradient
        if work.agreed(count * least > 0.8 * clock.left) and count > 2:
            wanted, count = count, work.agreed(max(int(clock.left / (3 * least + 40 * speed.gradient)), 2))
            clock.stopped = "time limit"
            self.notes.append(
                f"The time limit was too short to score all {wanted:,} images and give each the cheapest attack, so "
                f"the figures are for {count:,} of them, picked at random."
            )
        self._forecast = forecast(context, self.suite, self.effort, speed, count)
        others = speed.forward * (scoring_passes(context, self.draws) + 3 * len(self.deviations))
        others += reading + speed.gradient * sum(self.steps) * context.target.draws(PGD.draws)
        self._seconds = clock.elapsed + count * others + self._forecast.seconds * (1 + len(self.budgets))
        if work.progress and self._seconds > _WORTH_SAYING and self.suite.attacks != "quick":
            total = f"{'about' if self._forecast.whole else 'at least'} {tqdm.format_interval(self._seconds)}"
            limit = f" The limit is {tqdm.format_interval(clock.limit)}." if clock.limit < math.inf else ""
            print(f"Estimated time: {total} for {images_counted(count)}.{limit}", file=sys.stderr, flush=True)
        return count

    @contextmanager
    def showing(self, context: Context) -> Iterator[None]:
        clock = context.work.clock
        with clock.showing(min(self._seconds, clock.limit)) if context.work.progress else nullcontext():
            yield

    def run(self, context: Context) -> tuple[WorstCase, Probe, list[Finding]]:
        """Attacks until the end or until the clock says stop, and scores what was found."""
        work, clock, laps = context.work, context.work.clock, list[Lap]()
        state = WorstCase(context, self.draws, bool(self.suite.attacks or self.budgets or len(self.steps)))
        probe, opened, finished = run_probe(self._to_probe(context)), state, False
        with clock.watching(self._reserve(state)):
            if clock.limit < math.inf and self.suite.attacks:
                # An attack that was named gives exactly its own figure, unless it is cut short.
                opened = state if self.suite.is_audit else state.restarted(context.threat.eps)
                self._cheap_attacks(opened, probe, laps)
            self.suite.run(state, probe, self.effort, laps)
            opened = state
            self.curves["steps"].extend(sweeps.over_steps(state, self.steps))
            self.curves["eps"].extend(
                sweeps.over_eps(state, self.budgets, lambda other: self.suite.run(other, probe, self.effort))
            )
            self.curves["noise"].extend(sweeps.over_noise(state, self.deviations))
            finished = True
        if not finished:
            work.store = None  # what follows is no part of the whole run, which can go on from the saved work
            cut_to_the_budget(state)
        if opened is not state:
            state.absorb(opened)
            state.outcomes[:0] = opened.outcomes
        self._score(state)
        take_closer(state)
        findings = None
        if finished and clock.stopped != "interrupted":
            with clock.watching(self._reserve(state, scoring=False)):
                findings = findings_for(state, probe, laps, self.suite.is_audit)
        if findings is None:
            work.store, findings = None, findings_for(state, probe, laps, self.suite.is_audit, may_attack=False)
            if not self.suite.is_audit:
                self.notes.append("The checks for a weak attack did not run.")
        return state, probe, findings

    def _to_probe(self, context: Context) -> Context:
        """The probe cannot be stopped, so it gets no more images than a tenth of the time pays for."""
        work = context.work
        if self._speed is None or work.clock.limit == math.inf or context.target.habits.batch_dependent:
            return context
        each = self._speed.gradient * work.ranks * (24 if context.target.random else 2)
        rows = torch.arange(min(work.agreed(max(int(work.clock.left / 10 / each), 1)), len(context.labels), 32))
        return context.only(rows)

    def _cheap_attacks(self, state: WorstCase, probe: Probe, laps: list[Lap]) -> None:
        """One step for every image, then a few, then as much of an audit as should fit, before any dear attack."""
        work = state.context.work
        for name, attack in (("First, one step", FGSM(draws=1)), ("First, five steps", PGD(5, draws=1))):
            if len(left := state.unbroken()):
                state.try_attack(Stage(name, attack, left))
            if (share := work.agreed(work.clock.left / 2 / max(self._forecast.seconds, 1e-9))) > 1:
                return
            if self.suite.is_audit and not probe.informative:  # more steps along this gradient would be wasted
                break
        if self.suite.is_audit and self.effort > _LEAST_EFFORT:
            self.suite.run(state, probe, max(share * self.effort, _LEAST_EFFORT), laps)

    def _reserve(self, state: WorstCase, scoring: bool = True) -> float:
        """The seconds to keep for the report and for scoring, which gets fewer draws before it gets over a quarter."""
        work, count = state.context.work, len(state.images)
        if self._speed is None or work.clock.limit == math.inf:
            return -math.inf
        one_draw = 2 * count * self._speed.forward * state.context.target.random * scoring
        # The pass that is under way must end, and the report takes a gradient on a few images.
        passes = min(count, 8) + min(count, state.context.target.batch_size) * scoring
        report = 0.02 * work.clock.limit + passes * self._speed.gradient * work.ranks
        return report + min(self.draws * one_draw, max(work.clock.limit / 4, one_draw))

    def _score(self, state: WorstCase) -> None:
        """With as many of the draws as there is time for. One is enough for a figure without bias."""
        work, clock = state.context.work, state.context.work.clock
        while state.passes_to_score(1):
            seconds = clock.left - self._reserve(state, scoring=False) if clock.limit < math.inf else math.inf
            if clock.stopped == "interrupted":
                work.store, seconds = None, min(seconds, _AFTER_CTRL_C)
            if seconds < math.inf:
                speed = self._speed = self._speed or measure_speed(state.context)
                fitting = (n for n in range(state.draws, 1, -1) if state.passes_to_score(n) * speed.forward < seconds)
                state.draws = work.agreed(next(fitting, 1))
            with nullcontext() if clock.stopped == "interrupted" else clock.watching():
                _ = state.predictions
        if state.draws < self.draws:
            clock.stopped = clock.stopped or "time limit"
            self.notes.append(f"There was time to score each image on {state.draws} of the {self.draws} draws.")
