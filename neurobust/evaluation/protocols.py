"""Suites that are a fixed list of attacks, as papers report them."""

from collections.abc import Mapping

from neurobust.attacks import PGD, Attack, Square

# The OPL paper gives no step size and no number of queries. These are the usual ones.
PROTOCOLS: dict[str, Mapping[str, Attack]] = {
    "opl-pgd": {
        f"PGD-{steps}": PGD(steps, draws=5, restarts=5, step_size=0.25, momentum=0.0) for steps in (10, 20, 50, 100)
    },
    "opl-square": {"Square": Square(queries=5000)},
}
