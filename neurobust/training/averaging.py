"""Moving averages of a network's weights."""

from collections.abc import Iterator
from itertools import chain

import torch
from torch import Tensor, nn


@torch.no_grad()
def ema_update(slow: nn.Module, fast: nn.Module, share: float, buffers: bool = False) -> None:
    """slow <- slow + share (fast - slow), for each parameter of two networks of one build.

    With `buffers`, those of floats move too, and the others are copied.
    """

    def tensors(network: nn.Module) -> Iterator[Tensor]:
        return chain(network.parameters(), network.buffers() if buffers else ())

    pairs = list(zip(tensors(slow), tensors(fast), strict=True))
    if floats := [pair for pair in pairs if pair[0].is_floating_point()]:
        torch._foreach_lerp_([old for old, _ in floats], [new for _, new in floats], share)
    if others := [pair for pair in pairs if not pair[0].is_floating_point()]:
        torch._foreach_copy_([old for old, _ in others], [new for _, new in others])


def newest_share(decay: float, step: int) -> float:
    """The share that makes the average after `step` steps weigh step k by decay^(step - k), and the start by 0."""
    return (1 - decay) / (1 - decay**step)
