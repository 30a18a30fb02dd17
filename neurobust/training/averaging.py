"""Moving averages of a network's weights."""

import torch
from torch import Tensor, nn


@torch.no_grad()
def ema_update(slow: nn.Module, fast: nn.Module, share: float, buffers: bool = False) -> None:
    """slow <- slow + share (fast - slow), for each parameter of two networks of one build.

    With `buffers`, those of floats move too, and the others are copied.
    """
    pairs: list[tuple[Tensor, Tensor]] = list(zip(slow.parameters(), fast.parameters(), strict=True))
    pairs += zip(slow.buffers(), fast.buffers(), strict=True) if buffers else ()
    if floats := [pair for pair in pairs if pair[0].is_floating_point()]:
        torch._foreach_lerp_([old for old, _ in floats], [new for _, new in floats], share)
    if others := [pair for pair in pairs if not pair[0].is_floating_point()]:
        torch._foreach_copy_([old for old, _ in others], [new for _, new in others])
