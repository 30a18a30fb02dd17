"""The named suites, and the running of one."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from neurobust.attacks import PGD, Attack, AutoAttack, GaussianNoise, Square, Threat
from neurobust.attacks.race import Lap
from neurobust.errors import InputError
from neurobust.evaluation.audit import Audit
from neurobust.evaluation.least_change import Minimal
from neurobust.evaluation.probe import Probe
from neurobust.evaluation.quantizing import to_round
from neurobust.evaluation.worst_case import Stage, WorstCase
from neurobust.runtime.settings import require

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


@dataclass(frozen=True)
class Suite:
    """An audit, or attacks that each run on every image."""

    attacks: str | Mapping[str, Attack]

    @property
    def is_audit(self) -> bool:
        return isinstance(self.attacks, str) and self.attacks in AUDITS

    def run(self, state: WorstCase, probe: Probe, effort: float, laps: list[Lap] | None = None) -> None:
        """`laps` receives the race of repairs, if there is one, also when the clock stops the run."""
        if self.is_audit or self.attacks == "minimal":
            if len(unrounded := to_round(state.context)):  # these suites pass over an image that is already broken
                state.try_attack(Stage("Rounding to 8 bits", GaussianNoise(0.0), unrounded))
            audit = (Audit if self.is_audit else Minimal)(state, probe, effort)
            try:
                audit.run() if isinstance(audit, Minimal) else AUDITS[str(self.attacks)](audit)
            finally:
                if laps is not None and audit.laps:
                    laps[:] = audit.laps
        for name, attack in self.fixed(effort).items():
            state.try_attack(Stage(name, attack))

    def fixed(self, effort: float = 1.0) -> Mapping[str, Attack]:
        """The attacks that are known in advance. An audit has none."""
        if self.attacks == "pgd":
            return {"PGD": PGD(steps=math.ceil(20 * effort))}
        return PROTOCOLS.get(self.attacks, {}) if isinstance(self.attacks, str) else self.attacks


def suite_for(attacks: str | Mapping[str, Attack], threat: Threat) -> Suite:
    """The suite of that name or of those attacks. Refuses one that the threat does not allow."""
    if not isinstance(attacks, Mapping) and attacks not in (names := [*AUDITS, "minimal", "pgd", *PROTOCOLS]):
        raise InputError(f"attacks must be a dict of attacks or one of {', '.join(names)}, not {attacks!r}.")
    suite = Suite(attacks)
    require(Attack, **suite.fixed())
    for attack in suite.fixed().values():
        attack.check(threat)
    return suite
