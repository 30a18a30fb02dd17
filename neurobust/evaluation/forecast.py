"""Measures a model's speed, and estimates an evaluation's time from a trial of its attacks on a few images."""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from neurobust.attacks import PGD
from neurobust.attacks.losses import untargeted
from neurobust.evaluation import judging
from neurobust.evaluation.probe import run_probe
from neurobust.evaluation.suites import Suite
from neurobust.evaluation.worst_case import Stage, WorstCase
from neurobust.inspection.context import Context
from neurobust.runtime.clock import Clock
from neurobust.runtime.jobs import Work
from neurobust.runtime.seeds import seeded

_TIMING = 0.2  # seconds of one gradient, after which no larger batch is timed
_TRIAL = 14  # seconds
_TRIAL_IMAGES = 48
_BOOKKEEPING = 1.15  # an attack's time over that of its passes
# Where no trial is worth its time or none fits: gradients for each image, and for each that stays unbroken.
_FOR_EACH, _FOR_UNBROKEN = 15, 200


@dataclass(frozen=True)
class Speed:
    """Seconds for each image of a forward pass, and of a gradient, when all ranks share the work."""

    forward: float
    gradient: float

    def of(self, forward: float, backward: float) -> float:
        return _BOOKKEEPING * ((forward - backward) * self.forward + backward * self.gradient)


@dataclass(frozen=True)
class Forecast:
    """The seconds of one run of a suite. Unless `whole`, its trial was cut short and it may take far longer."""

    seconds: float
    whole: bool = True


def measure_speed(context: Context) -> Speed:
    """Times ever larger batches, until one is full or slow."""
    target, work, threat = context.target, context.work, context.threat
    most, before = min(target.batch_size, len(context.labels)), Counter(target.passes)
    size = most if target.habits.batch_dependent else min(2, most)

    def seconds_of(run: Callable[[], Tensor]) -> float:
        start = time.perf_counter()
        run().sum().item()  # waits for the device
        return max(time.perf_counter() - start, 1e-6)

    def step() -> Tensor:
        return threat.project(images + threat.step(target.gradient(images, untargeted(labels))[1]), images)

    with seeded(0, work.device):
        while True:
            images, labels = context.take(torch.arange(size))
            if (gradient := seconds_of(step)) > _TIMING or size == most:
                break
            size = min(4 * size, most)
        if gradient < 5 * _TIMING:  # the first pass at a new size also sets up memory and kernels
            gradient = min(gradient, seconds_of(step))
        forward = min(seconds_of(lambda: target.logits(images)), gradient)
    work.spent.update(target.passes - before)
    return work.agreed(Speed(forward / size / work.ranks, gradient / size / work.ranks))


def forecast(context: Context, suite: Suite, effort: float, speed: Speed, count: int) -> Forecast:
    """For `count` images like those of the context. A run that is short in any case gets no trial."""
    if not suite.attacks or not context.threat.eps:
        return Forecast(0)
    one_run, gradient = count * speed.gradient, speed.gradient * context.work.ranks
    if suite.attacks == "quick" or one_run * (400 if suite.is_audit else 1000) * effort < _TRIAL:
        return Forecast(one_run * _BOOKKEEPING * effort * (_FOR_EACH + _FOR_UNBROKEN / 2 * (suite.attacks != "quick")))
    seconds = min(_TRIAL, context.work.clock.left / 12)
    affordable = seconds / (_FOR_UNBROKEN * effort * gradient)
    size = min(_TRIAL_IMAGES, count // 6, len(context.labels), max(int(affordable), 4) if affordable > 1.5 else 2)
    return context.work.agreed(_trial(context, suite, effort, speed, count, size, seconds))


def _trial(context: Context, suite: Suite, effort: float, speed: Speed, count: int, size: int, most: float) -> Forecast:
    """Runs the suite on `size` images, or a few steps of PGD on two if an audit cannot be judged on so few."""
    target, clock, brief = context.target, Clock(most), suite.is_audit and size < 4
    rows = torch.arange(min(max(size, 2), len(context.labels)))
    work = Work(context.work.seed, context.work.device, target.passes, clock=clock)
    few, before, state = (
        replace(context.only(rows), work=work),
        work.spent.copy(),
        None,
    )
    with clock.watching(reserve=0):
        state = WorstCase(few, 1)
        if brief:
            state.try_attack(Stage("trial", PGD(3, draws=1), state.unbroken()))
        else:
            suite.run(state, run_probe(few), effort)
    if clock.stopped == "interrupted":
        raise KeyboardInterrupt
    context.work.spent.update(spent := work.spent - before)
    scale, outcomes = count / len(rows), [] if state is None else state.outcomes
    if not suite.is_audit:
        # A whole trial has rows, which leave out the probe.
        passes = [sum(getattr(each.row, name) for each in outcomes) for name in ("forward", "backward")]
        more = (scale - 1) * speed.of(*((spent["forward"], spent["backward"]) if clock.stopped else passes))
        return Forecast(clock.elapsed + more, whole=not clock.stopped)
    seconds = clock.elapsed
    for outcome in outcomes:
        # A stage that breaks nothing stays on the closest images. One that aims at a single image says little.
        spreads = (outcome.stage.aims is not None and outcome.row.images > 1) or outcome.gains.sum() > 0.5
        seconds += ((scale if spreads else math.sqrt(scale)) - 1) * speed.of(outcome.row.forward, outcome.row.backward)
    if not (brief or clock.stopped) or len(outcomes) > 3:  # the first stages, on the most images, cost the most
        return Forecast(seconds)
    gradients = (
        effort * count * (_FOR_EACH + _FOR_UNBROKEN * (float(state.right.mean()) if state and outcomes else 0.5))
    )
    usual = max(speed.of(gradients, gradients), seconds)
    return Forecast(usual if brief or not outcomes else math.sqrt(seconds * usual))


def scoring_passes(context: Context, draws: int) -> int:
    """For each image, about: choosing and scoring it clean, and scoring its worst case."""
    return judging.CHOOSING_DRAWS + draws + (draws + judging.few_of(draws)) // 2 if context.target.random else 1
