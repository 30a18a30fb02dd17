"""Send each image of a batch through its own sequence of operations."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Maps NCHW images and one amount per image, shaped (N, 1, 1, 1), to new images.
Operation = Callable[[Tensor, Tensor], Tensor]

SKIP = -1


class Chains(NamedTuple):
    """For each image (row) and step (column), the index of an operation or ``SKIP``, and the amount to give it."""

    choices: Tensor
    amounts: Tensor


def apply_chains_(images: Tensor, chains: Chains, operations: Sequence[Operation]) -> Tensor:
    """Run the chains in place. At each step, an operation is called once, on all the images that chose it."""
    choices = chains.choices.T
    options = torch.arange(SKIP, len(operations), device=choices.device)
    counts = (choices[..., None] == options).sum(1).tolist()  # the only wait for the device
    for order, sizes, amounts in zip(choices.argsort(dim=1), counts, chains.amounts.T, strict=True):
        _skipped, *groups = order.split(sizes)
        for operation, group in zip(operations, groups, strict=True):
            if len(group):
                changed = operation(images.index_select(0, group), amounts[group].view(-1, 1, 1, 1))
                images.index_copy_(0, group, changed)
    return images
