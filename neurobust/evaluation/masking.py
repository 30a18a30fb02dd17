"""Looks for signs that attacks failed for another reason than robustness, and says so in plain words."""

from collections.abc import Iterator
from dataclasses import replace

from neurobust.attacks import BIM, FGSM, PGD, BranchSearch, PixelFlips
from neurobust.evaluation.probe import PROBE_DRAWS, Probe, discrete_attacks
from neurobust.evaluation.statistics import clearly_below
from neurobust.evaluation.worst_case import Outcome, Stage, WorstCase

_SAMPLE = 48  # the fewest images in a check that runs an attack of its own


def outdone(state: WorstCase) -> tuple[Outcome, Outcome] | None:
    """The best white-box attack and an attack without gradients that clearly beats it, if there is one."""
    best = {
        white: min(group, key=lambda outcome: float(outcome.correct.mean()))
        for white in (True, False)
        if (group := [o for o in state.outcomes if (o.stage.attack.access == "white-box") == white])
    }
    if len(best) == 2 and clearly_below(best[False].correct, best[True].correct):
        return best[True], best[False]
    return None


def warnings_for(state: WorstCase, probe: Probe, audited: bool) -> list[str]:
    """Each says what was seen, what it means, and which figure to trust."""
    if not state.outcomes or state.context.threat.eps == 0:
        return []
    trust = (
        "Trust only the worst case over all attacks, and that as an upper bound."
        if audited
        else "This report's robust accuracy may be far too high: run the audit suite and trust the lower figure."
    )
    findings = (*_of_gradient(probe), *_of_results(state, probe, audited), *(() if audited else _of_hard_parts(state)))
    return [f"{finding} {trust}" for finding in findings]


def _of_hard_parts(state: WorstCase) -> Iterator[str]:
    tried = any(isinstance(outcome.stage.attack, BranchSearch | PixelFlips) for outcome in state.outcomes)
    if not tried and discrete_attacks(state.context):
        yield (
            "Gradient masking: the model takes a hard step or choice, which its gradient does not show, and no "
            "discrete attack has run against it."
        )


def _of_gradient(probe: Probe) -> Iterator[str]:
    if probe.missing:
        kind, share = ("NaN or infinite", probe.not_finite) if probe.not_finite else ("zero or missing", probe.zero)
        yield (
            f"Gradient masking: the gradient is {kind} on {share:.0%} of the images probed. "
            "Attacks that follow it cannot move, however fragile the model is."
        )
    if probe.noisy:
        yield (
            f"Gradient masking: two estimates of the gradient at one image, of {PROBE_DRAWS} draws each, have a cosine "
            f"of {probe.agreement:z.2f}. The gradient is mostly noise, so attacks that follow it wander."
        )
    if probe.misleading:
        yield (
            f"Gradient masking: a short step along the gradient gains {probe.linearity:.0%} of the loss that it "
            "predicts. The gradient does not describe the model at the scale of an attack."
        )


def _of_results(state: WorstCase, probe: Probe, audited: bool) -> Iterator[str]:
    if pair := outdone(state):
        white, other = (f"{outcome.stage.name} leaves {outcome.row.accuracy.value:.1%}" for outcome in pair)
        yield (
            f"Gradient masking: {other} without the model's gradient, while with it {white}. "
            "An attacker who knows less should not do better."
        )
    iterative = [o.stage.attack for o in state.outcomes if isinstance(o.stage.attack, PGD | BIM)]
    sample = state.unbroken()[: max(_SAMPLE, len(state.images) // 20)]
    if not probe.informative or not iterative or not len(sample):
        return
    longest = max(iterative, key=lambda attack: attack.steps)

    def breaks(stage: Stage) -> float:
        """How many of the sampled images a check takes from the worst case, if that is more than a stray few."""
        taken = float((state.correct - state.try_attack(stage, keep=audited).correct)[sample].sum())
        return taken if taken >= max(3, 0.02 * len(state.correct)) else 0

    if longest.steps > 1 and (count := breaks(Stage("check: one step", FGSM(longest.draws), sample))):
        yield (
            f"Gradient masking: a single step breaks {count:.0f} images that {longest.steps} steps did not. "
            "The iterative attack is getting stuck."
        )
    further = replace(longest, steps=2 * longest.steps)
    further = replace(further, targets=0, restarts=1) if isinstance(further, PGD) else further
    if count := breaks(Stage("check: more steps", further, sample)):
        yield (
            f"Accuracy is still falling: {further.steps} steps break {count:.0f} images that {longest.steps} did not. "
            "The attack stopped too early."
        )
    context, sample = state.context, sample[:_SAMPLE]
    unbounded = state.restarted(context.threat.diameter(context.images))
    # From the clean image and in short steps: a random start this far out would break images without any gradient.
    huge = unbounded.try_attack(Stage("check: huge budget", BIM(50, 0.02, longest.draws), sample)).correct[sample]
    if huge.sum() >= max(3, 0.1 * len(sample)):
        yield (
            f"Gradient masking: with a budget that allows any image at all, a gradient attack still leaves "
            f"{huge.mean():.0%} of {len(sample)} images right. A working attack would leave about none."
        )
