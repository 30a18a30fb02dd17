"""Send each image of a batch through its own sequence of operations."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

# Maps NCHW images and one amount per image, shaped (N, 1, 1, 1), to new images.
Operation = Callable[[Tensor, Tensor], Tensor]

SKIP = -1


class Chains(NamedTuple):
    """For each image (row) and step (column), the index of an operation or ``SKIP``, and the amount to give it.

    They are drawn on the host, which must know the size of each group and would otherwise wait for a GPU to learn it.
    """

    choices: Tensor
    amounts: Tensor


def apply_chains_(images: Tensor, chains: Chains, operations: Sequence[Operation]) -> Tensor:
    """Run the chains in place. At each step, an operation is called once, on all the images that chose it."""
    choices = chains.choices.T
    counts = (choices[..., None] == torch.arange(SKIP, len(operations), device="cpu")).sum(1).tolist()
    orders = choices.argsort(dim=1)
    amounts = chains.amounts.T.gather(1, orders)[..., None, None, None]
    orders, amounts = (each.to(images.device, non_blocking=True) for each in (orders, amounts))
    for step, sizes in enumerate(counts):
        for operation, (start, stop) in zip(operations, pairwise(accumulate(sizes)), strict=True):
            if stop > start:
                group = orders[step, start:stop]
                images.index_copy_(0, group, operation(images.index_select(0, group), amounts[step, start:stop]))
    return images
