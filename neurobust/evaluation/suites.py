"""The named suites. A suite runs its stages on a state, and returns the laps of its race of repairs, if it held one."""

import math
from collections.abc import Callable, Mapping

from neurobust.attacks import PGD, Attack, AutoAttack, Square, Threat
from neurobust.attacks.race import Lap
from neurobust.errors import InputError
from neurobust.evaluation.audit import Audit
from neurobust.evaluation.probe import Probe
from neurobust.evaluation.worst_case import Stage, WorstCase
from neurobust.runtime.settings import require

Suite = Callable[[WorstCase, Probe, float], list[Lap]]

AUDITS = {"audit": Audit.whole, "quick": Audit.quick}
# Fixed lists of attacks, as papers report them.
PROTOCOLS: dict[str, Mapping[str, Attack]] = {
    "autoattack": {"AutoAttack": AutoAttack("standard")},
    "autoattack-rand": {"AutoAttack-rand": AutoAttack("rand")},
    # The OPL paper gives no step size and no number of queries. These are the usual ones.
    "opl-pgd": {
        f"PGD-{steps}": PGD(steps, draws=5, restarts=5, step_size=0.25, momentum=0.0) for steps in (10, 20, 50, 100)
    },
    "opl-square": {"Square": Square(queries=5000)},
}


def suite_for(attacks: str | Mapping[str, Attack], threat: Threat) -> Suite:
    """The suite of that name, or one that runs each given attack on every image."""
    if not isinstance(attacks, Mapping) and attacks not in (names := [*AUDITS, "pgd", *PROTOCOLS]):
        raise InputError(f"attacks must be a dict of attacks or one of {', '.join(names)}, not {attacks!r}.")
    fixed = PROTOCOLS.get(attacks, {}) if isinstance(attacks, str) else attacks
    require(Attack, **fixed)
    for attack in fixed.values():
        attack.check(threat)

    def run(state: WorstCase, probe: Probe, effort: float) -> list[Lap]:
        if isinstance(attacks, str) and attacks in AUDITS:
            AUDITS[attacks](audit := Audit(state, probe, effort))
            return audit.laps
        for name, attack in ({"PGD": PGD(steps=math.ceil(20 * effort))} if attacks == "pgd" else fixed).items():
            state.try_attack(Stage(name, attack))
        return []

    return run
