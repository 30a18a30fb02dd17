"""Looks in the results for signs that attacks failed for another reason than robustness."""

from collections.abc import Iterator
from dataclasses import replace

from neurobust.attacks import BIM, FGSM, PGD, BranchSearch, PixelFlips
from neurobust.evaluation.probe import Probe, discrete_attacks
from neurobust.evaluation.statistics import clearly_below
from neurobust.evaluation.worst_case import Stage, WorstCase

_SAMPLE = 48  # the fewest images in a check that runs an attack of its own


def outdone(state: WorstCase) -> Iterator[str]:
    """An attack without the model's gradient that clearly beats all with it."""
    best = {
        white: min(group, key=lambda outcome: float(outcome.right.mean()))
        for white in (True, False)
        if (group := [each for each in state.outcomes if (each.stage.attack.access == "white-box") == white])
    }
    if len(best) == 2 and clearly_below(best[False].right, best[True].right):
        white, other = (f"{best[key].stage.name} leaves {best[key].right.mean():.1%}" for key in (True, False))
        yield f"{other} without the model's gradient, while with it {white}. Knowing less should not help an attacker."


def of_named_attacks(state: WorstCase, probe: Probe) -> Iterator[str]:
    """Checks that run attacks of their own. What those find does not count in the report's figures."""
    tried = any(isinstance(outcome.stage.attack, BranchSearch | PixelFlips) for outcome in state.outcomes)
    if not tried and discrete_attacks(state.context):
        yield "The model takes a hard step or choice that its gradient does not show, and no discrete attack has run."
    iterative = [each.stage.attack for each in state.outcomes if isinstance(each.stage.attack, PGD | BIM)]
    sample = state.unbroken()[: max(_SAMPLE, len(state.images) // 20)]
    if not probe.informative or not iterative or not len(sample):
        return
    longest = max(iterative, key=lambda attack: attack.steps)

    def breaks(stage: Stage) -> float:
        """How many of the sampled images a check takes from the worst case, if that is more than a stray few."""
        taken = float(state.try_attack(stage, keep=False).gains.sum())
        return taken if taken >= max(3, 0.02 * len(state.images)) else 0

    if longest.steps > 1 and (count := breaks(Stage("check: one step", FGSM(longest.draws), sample))):
        yield f"The iterative attack is stuck: a single step breaks {count:.0f} images that {longest.steps} did not."
    further = replace(longest, steps=2 * longest.steps)
    further = replace(further, targets=0, restarts=1) if isinstance(further, PGD) else further
    if count := breaks(Stage("check: more steps", further, sample)):
        yield f"Accuracy is still falling: {further.steps} steps break {count:.0f} images that {longest.steps} did not."
    sample, unbounded = sample[:_SAMPLE], state.restarted(state.context.threat.diameter(state.images))
    # From the clean image and in short steps: a random start this far out would break images without any gradient.
    huge = unbounded.try_attack(Stage("check: huge budget", BIM(50, 0.02, longest.draws), sample)).right[sample]
    if huge.sum() >= max(3, 0.1 * len(sample)):
        yield (
            f"With a budget that allows any image at all, a gradient attack still leaves {huge.mean():.0%} of "
            f"{len(sample)} images right. A working attack would leave about none."
        )
