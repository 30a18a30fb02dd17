"""The optimisers and schedules that a method can be given by name."""

import math
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import SGD, Adam, Optimizer
from torch.optim.lr_scheduler import LambdaLR

from neurobust.training.muon import Muon

OptimizerName = Literal["adam", "sgd", "muon"]
Schedule = Literal["constant", "cosine"]


def named(name: OptimizerName, weights: Iterable[Tensor], learning_rate: float, weight_decay: float) -> Optimizer:
    if name == "sgd":
        return SGD(weights, learning_rate, momentum=0.9, weight_decay=weight_decay)
    return (Muon if name == "muon" else adam)(weights, learning_rate, weight_decay)


def scheduled(optimizer: Optimizer, schedule: Schedule, total_steps: Callable[[str], float]) -> Any:
    """The optimiser and its schedule, as `configure_optimizers` returns them."""
    if schedule == "constant":
        return optimizer
    steps = total_steps("The cosine schedule")
    cosine = LambdaLR(optimizer, lambda step: (1 + math.cos(math.pi * min(step / steps, 1))) / 2)
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cosine, "interval": "step"}}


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
