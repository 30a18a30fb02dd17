"""What is left of a defence once the attacker knows of it."""

from typing import Any

from neurobust.evaluation import statistics
from neurobust.evaluation.audit import Audit
from neurobust.evaluation.probe import run_probe
from neurobust.evaluation.worst_case import WorstCase
from neurobust.inspection.context import Context

_DRAWS = 20


def adaptive_accuracy(context: Context, effort: float) -> dict[str, Any]:
    """Each image's worst case over the audit's white-box stages. The whole audit can only find less."""
    state, probe = WorstCase(context, _DRAWS), run_probe(context)
    Audit(state, probe, effort).white_box()
    return {
        "threat": str(context.threat),
        "accuracy": statistics.estimate(state.correct),
        "attacks": [outcome.stage.name for outcome in state.outcomes],
        "noisy_gradient": probe.noisy,
    }
