"""One rule for each kind of gradient masking: what to recognise, another backward pass for it, and its words."""

from neurobust.inspection.rules.arrays import ThroughNumPy
from neurobust.inspection.rules.base import Rule
from neurobust.inspection.rules.custom import Opened
from neurobust.inspection.rules.cuts import Cut
from neurobust.inspection.rules.draws import Quiet
from neurobust.inspection.rules.finite import Finite
from neurobust.inspection.rules.jpeg import Jpeg
from neurobust.inspection.rules.loops import Loop
from neurobust.inspection.rules.optimisation import Iterates, Unrolled
from neurobust.inspection.rules.ranks import RankFilter
from neurobust.inspection.rules.saturation import Saturation
from neurobust.inspection.rules.selection import Selection
from neurobust.inspection.rules.staircase import Staircase
from neurobust.inspection.rules.steps import ROUNDING, HardStep

__all__ = [
    "ROUNDING",
    "RULES",
    "Cut",
    "Finite",
    "HardStep",
    "Iterates",
    "Jpeg",
    "Loop",
    "Opened",
    "Quiet",
    "RankFilter",
    "Rule",
    "Saturation",
    "Selection",
    "Staircase",
    "ThroughNumPy",
    "Unrolled",
]

# Those that the trace asks about single calls. It finds loops, inner optimisation and draws from the pass as a whole.
RULES: tuple[type[Rule], ...] = (Saturation, HardStep, Selection, Cut, Finite)
