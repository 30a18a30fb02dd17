"""Autograd functions that bring their own backward pass."""

from dataclasses import dataclass

from neurobust.inspection.rewiring import Rewiring
from neurobust.inspection.rules.base import Rule


@dataclass(frozen=True)
class Opened(Rule):
    """A custom function's own backward pass is set aside, and the other rules apply inside its forward pass."""

    def __str__(self) -> str:
        return "custom functions opened"

    def begin(self, run: Rewiring) -> None:
        run.opens, run.window = True, max(run.window, 1)
