"""Defences that hide their gradient, each with its budget, the cause of the masking and an adaptive attack."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn

from zoo import activations, by_hand, iterative, preprocessing
from zoo.training import Networks

Cause = Literal["saturation", "hard step", "selection", "detached", "loop", "inner optimisation", "randomness", "batch"]
CACHE = Path(tempfile.gettempdir()) / "zoo-cache"


@dataclass(frozen=True)
class Defence:
    """A defence that is built and read like a `Case`.

    Args:
        make: Puts the defence together from trained networks.
        attack: The hand-written attack, from the model, images, labels and budget to adversarial images.
        cause: The kinds of masking in it, the main one first.
        eps: The budget.
        data: The data set that it classifies.
        norm: The norm of the budget.
    """

    make: Callable[[Networks], nn.Module]
    attack: Callable[[Any, Tensor, Tensor, float], Tensor]
    cause: tuple[Cause, ...]
    eps: float
    data: Literal["mnist", "cifar10"] = "mnist"
    norm: Literal["linf"] = "linf"

    def build(self, models: Path, cache: Path = CACHE) -> nn.Module:
        """The full version, from the folder of published weights. What it trains is kept in `cache`."""
        return self.make(Networks(1000, models, cache)).eval()

    def small(self, cache: Path | None = None) -> nn.Module:
        """A version for MNIST that needs no published weights, and trains for about a second."""
        return self.make(Networks(150, cache=cache)).eval()

    @property
    def small_eps(self) -> float:
        """The budget for the small version."""
        return self.eps if self.data == "mnist" else 0.15


DEFENCES = {
    "local-winners": Defence(activations.local_winners, by_hand.local_winners, ("saturation", "randomness"), 0.12),
    "k-winners": Defence(activations.k_winners, by_hand.k_winners, ("selection", "hard step"), 0.1),
    "activation-pruning": Defence(activations.activation_pruning, by_hand.activation_pruning, ("randomness",), 0.12),
    "saturated-sigmoids": Defence(activations.saturated_sigmoids, by_hand.saturated_sigmoids, ("saturation",), 0.05),
    "distillation": Defence(activations.distillation, by_hand.distillation, ("saturation",), 0.1),
    "thermometer": Defence(preprocessing.thermometer, by_hand.quantised, ("hard step", "detached", "selection"), 0.15),
    "bit-depth": Defence(preprocessing.bit_depth, by_hand.quantised, ("hard step",), 0.08),
    "median-filter": Defence(preprocessing.median_filter, by_hand.median_filter, ("detached",), 0.12),
    "jpeg-resize-pad": Defence(
        preprocessing.jpeg_resize_pad, by_hand.jpeg_resize_pad, ("detached", "randomness"), 2 / 255, "cifar10"
    ),
    "majority-vote": Defence(preprocessing.majority_vote, by_hand.majority_vote, ("selection", "randomness"), 0.15),
    "anti-adversary": Defence(iterative.anti_adversary, by_hand.anti_adversary, ("inner optimisation",), 0.1),
    "tent": Defence(iterative.tent, by_hand.tent, ("inner optimisation", "batch"), 0.08),
    "adam-purifier": Defence(iterative.adam_purifier, by_hand.adam_purifier, ("inner optimisation", "detached"), 0.2),
    "recurrent-denoiser": Defence(iterative.recurrent_denoiser, by_hand.recurrent_denoiser, ("loop",), 0.3),
}
