"""A model, and the threat under which it is judged."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from torch import nn


@dataclass(frozen=True)
class Case:
    """A model with published weights.

    Args:
        build: Makes the model, in eval mode, from the folder of published weights. It takes pixels in [0, 1].
        data: The data set that it classifies.
        norm: The norm of the budget.
        eps: The budget.
    """

    build: Callable[[Path], nn.Module]
    data: Literal["mnist", "cifar10"]
    norm: Literal["linf", "l2", "l1"]
    eps: float
