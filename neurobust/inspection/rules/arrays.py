"""Steps that are written in NumPy."""

from dataclasses import dataclass

from neurobust.inspection.arrays import Tape
from neurobust.inspection.rewiring import Rewiring
from neurobust.inspection.rules.base import Rule


@dataclass(frozen=True)
class ThroughNumPy(Rule):
    """The gradient of the same arithmetic in torch. Where that loses the trail, the graph is rejoined as usual."""

    copies = True

    def __str__(self) -> str:
        return "NumPy's arithmetic repeated in torch"

    def begin(self, run: Rewiring) -> None:
        run.tape = Tape()
