"""Counts FLOPs as PyTorch's counter does for direct convolutions: two for each multiply-add of a product."""

import copy
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode


@runtime_checkable
class Counted(Protocol):
    """A network whose kernels do other arithmetic than its equations, so that it must count its own `passes`."""

    def passes(self, shape: Sequence[int]) -> tuple[int, int, int]: ...


def passes(network: nn.Module, shape: Sequence[int]) -> tuple[int, ...]:
    """FLOPs for one CHW image: of a forward pass, of one with the image's gradient, and of one with the weights'."""
    if isinstance(network, Counted):
        return network.passes(shape)
    network, counts = copy.deepcopy(network).cpu().float().eval(), []
    for of_image, of_weights in ((False, False), (True, False), (False, True)):
        with torch.enable_grad(), FlopCounterMode(display=False) as counter:
            logits = network.requires_grad_(of_weights)(torch.zeros(1, *shape, requires_grad=of_image).clone())
            if logits.requires_grad:
                logits.sum().backward()
        counts.append(counter.get_total_flops())
    return tuple(counts)


def products(module: nn.Module) -> int:
    """FLOPs at one position, if every weight of two or four dimensions is used once."""
    weights = (weight for name, weight in module.named_parameters() if name.endswith("weight"))
    return sum(2 * weight.numel() for weight in weights if weight.ndim > 1)
