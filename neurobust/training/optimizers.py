"""The optimisers and schedules that can be given by name, and the base of the methods that use them."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from neurobust.data.augmentation import Augmentation
from neurobust.errors import InputError
from neurobust.runtime.settings import at_least, chosen, require
from neurobust.training.method import Method
from neurobust.training.muon import Muon

_NO_AUGMENTATION = Augmentation()


class GradientMethod(Method):
    """A method that one optimiser trains on augmented images.

    Args:
        optimizer: adam, sgd with momentum 0.9, or muon, which leaves all but the convolutions to Adam.
        learning_rate: The optimiser's step size, at its peak.
        weight_decay: L2 penalty on every weight. Muon instead shrinks the convolutions by this times its step size.
        schedule: constant keeps the learning rate, and cosine lets it fall to zero by the end of training.
        augmentation: Applied to each training batch. In pretraining, it makes each of the two views.
    """

    def __init__(
        self,
        optimizer: str = "adam",
        learning_rate: float = 1e-3,
        weight_decay: float = 0.0,
        schedule: str = "constant",
        augmentation: Augmentation = _NO_AUGMENTATION,
    ) -> None:
        super().__init__()
        require(Augmentation, augmentation=augmentation)
        self.optimizer_name = chosen(self, _OPTIMIZERS, optimizer=optimizer)
        self.schedule = chosen(self, ("constant", "cosine"), schedule=schedule)
        at_least(0, learning_rate=learning_rate, weight_decay=weight_decay)
        self.learning_rate, self.weight_decay, self.augmentation = learning_rate, weight_decay, augmentation

    def trained_weights(self) -> Iterable[Tensor]:
        return [weight for weight in self.parameters() if weight.requires_grad]

    def total_steps(self, needed_by: str) -> float:
        """The optimiser steps of the whole fit."""
        if not 1 <= (steps := self.trainer.estimated_stepping_batches) < math.inf:
            raise InputError(f"{needed_by} needs an end: set max_epochs or max_steps.")
        return steps

    def configure_optimizers(self) -> Any:
        build = _OPTIMIZERS[self.optimizer_name]
        optimizer = build(self.trained_weights(), self.learning_rate, weight_decay=self.weight_decay)
        if self.schedule == "constant":
            return optimizer
        steps = self.total_steps("The cosine schedule")
        cosine = LambdaLR(optimizer, lambda step: (1 + math.cos(math.pi * min(step / steps, 1))) / 2)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cosine, "interval": "step"}}

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        earlier = self.global_step
        super().optimizer_step(*args, **kwargs)
        self.update_averages(earlier)

    def update_averages(self, earlier_steps: int) -> None:
        """Moves any moving average of the weights, after each step of the optimiser."""


def adam(weights: Iterable[Tensor], learning_rate: float, weight_decay: float = 0.0) -> Adam:
    """`torch.optim.Adam`, fused if every weight is a real tensor on a CPU or a CUDA device."""
    weights = list(weights)
    fused = all(weight.is_floating_point() and weight.device.type in ("cpu", "cuda") for weight in weights)
    optimizer = Adam(weights, learning_rate, weight_decay=weight_decay, fused=fused or None)
    # Lightning refuses to clip for an optimiser that would undo loss scaling itself, so leave that to the scaler.
    optimizer._step_supports_amp_scaling = False
    optimizer.register_step_post_hook(_mark_changed)
    optimizer.register_load_state_dict_post_hook(_match_layouts)
    return optimizer


def _mark_changed(optimizer: Optimizer, *_: Any) -> None:
    """The fused kernel leaves the weights' version counters as they were."""
    torch.autograd.graph.increment_version(list(optimizer.state))


def _match_layouts(optimizer: Optimizer) -> None:
    """The fused kernel walks raw memory, so stored moments must lie as their weights do."""
    for weight, state in optimizer.state.items():
        for name in ("exp_avg", "exp_avg_sq"):
            if state[name].stride() != weight.stride():
                state[name] = torch.empty_like(weight).copy_(state[name])


_OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {"adam": adam, "sgd": partial(SGD, momentum=0.9), "muon": Muon}
