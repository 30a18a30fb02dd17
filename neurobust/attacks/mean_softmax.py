"""The model as other libraries' attacks see it."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from neurobust.inspection.target import Target
from neurobust.runtime.seeds import seeded


class _Recomputed(torch.autograd.Function):
    """The logits of many draws. The backward pass runs them again, so that only one batch's graph ever exists."""

    @staticmethod
    def forward(ctx: Any, images: Tensor, target: Target, draws: int) -> Tensor:
        ctx.given = images.detach().clone(), target, draws, int(torch.randint(2**31, ()))
        with seeded(ctx.given[3], images.device):
            return target.logits(images.detach(), draws)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (images, target, draws, seed), rows, done = ctx.given, gradient.flatten(0, 1), 0

        def loss(logits: Tensor, index: Tensor) -> Tensor:
            nonlocal done
            done += len(index)
            return logits * rows[done - len(index) : done]

        with seeded(seed, images.device), torch.enable_grad():
            return draws * target.gradient(images, loss, draws)[1], None, None


class MeanSoftmax(nn.Module):
    """The log of the mean softmax, whose entry for the true class follows the model's expected accuracy.

    Averaging logits instead would attack an ensemble, not the model given.
    """

    def __init__(self, target: Target, draws: int, device: torch.device) -> None:
        super().__init__()
        self.target, self.draws = target, target.draws(draws)
        self.anchor = nn.Parameter(torch.zeros((), device=device), requires_grad=False)  # shows libraries the device

    def forward(self, images: Tensor) -> Tensor:
        target, habits = self.target, self.target.habits
        if self.draws * len(images) > target.batch_size or habits.reentrant or habits.shared_draws:
            logits = _Recomputed.apply(images, target, self.draws)
        else:
            logits = target(images.repeat(self.draws, 1, 1, 1)).unflatten(0, (self.draws, -1))
        if images.requires_grad and not logits.requires_grad:  # the libraries stop where no gradient flows
            logits = logits + 0 * images.flatten(1)[:, :1]
        return logits[0].contiguous() if self.draws == 1 else logits.log_softmax(2).logsumexp(0) - math.log(self.draws)
