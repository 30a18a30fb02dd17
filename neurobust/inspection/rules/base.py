"""What every rule is."""

from typing import Any, ClassVar

from torch import Tensor

from neurobust.inspection.calls import Call
from neurobust.inspection.rewiring import Rewiring


class Rule:
    """Base of all rules.

    Attributes:
        kind: The name of the masking.
        calls: The torch calls that it may act on.
        telling: Those of them that an ordinary classifier has no use for, so that finding one is worth reporting.
        copies: Whether it differentiates a copy of the very step that it has found, and so is worth a long run even
            if it loses a short one.
        seen: What such a call does to the gradient. `{call}` is its name.
        advice: What to do about it.
    """

    kind: ClassVar[str]
    calls: ClassVar[set[str]] = set()
    telling: ClassVar[set[str]] = set()
    copies: ClassVar[bool] = False
    seen: ClassVar[str]
    advice: ClassVar[str]

    @classmethod
    def recognises(cls, call: Call) -> bool:
        """Whether this call, on values that depend on the images, hides their gradient."""
        return True

    def begin(self, run: Rewiring) -> None:
        """Sets a forward pass up."""

    def takes(self, call: Call, run: Rewiring) -> bool:
        return call.name in self.calls

    def proxy(self, call: Call, run: Rewiring) -> Any:
        """What is differentiated in place of the call. None is the call itself.

        The call's tensors are differentiable copies, with masks and whole numbers as floats.
        """

    def instead(self, call: Call) -> Tensor | None:
        """The call's result with its gradient attached, for a rule that can do both more cheaply than by a proxy."""
        return None


def axis_of(call: Call, position: int, default: int | None = -1) -> Any:
    dim = call.argument(position, "dim")
    return call.kwargs.get("axis", default) if dim is None else dim
