"""Adam, in one kernel where the device has one."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, Optimizer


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
