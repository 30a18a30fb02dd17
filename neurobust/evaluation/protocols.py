"""Suites that are a fixed list of attacks, as papers report them."""

from collections.abc import Mapping

from neurobust.attacks import PGD, Attack, AutoAttack, Square

PROTOCOLS: dict[str, Mapping[str, Attack]] = {
    "autoattack": {"AutoAttack": AutoAttack("standard")},
    "autoattack-rand": {"AutoAttack-rand": AutoAttack("rand")},
    # The OPL paper gives no step size and no number of queries. These are the usual ones.
    "opl-pgd": {
        f"PGD-{steps}": PGD(steps, draws=5, restarts=5, step_size=0.25, momentum=0.0) for steps in (10, 20, 50, 100)
    },
    "opl-square": {"Square": Square(queries=5000)},
}
