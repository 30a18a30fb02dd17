"""The model as other libraries' attacks see it."""

import math

import torch
from torch import Tensor, nn

from neurobust.inspection.target import Target


class MeanSoftmax(nn.Module):
    """The log of the mean softmax, whose entry for the true class follows the model's expected accuracy.

    Averaging logits instead would attack an ensemble, not the model given.
    """

    def __init__(self, target: Target, draws: int, device: torch.device) -> None:
        super().__init__()
        self.target, self.draws = target, target.draws(draws)
        self.anchor = nn.Parameter(torch.zeros((), device=device), requires_grad=False)  # shows libraries the device

    def forward(self, images: Tensor) -> Tensor:
        stacked = images.repeat(self.draws, 1, 1, 1)
        logits = torch.cat([self.target(part) for part in stacked.split(self.target.batch_size)])
        if images.requires_grad and not logits.requires_grad:  # the libraries stop where no gradient flows
            logits = logits + 0 * stacked.flatten(1)[:, :1]
        if self.draws == 1:
            return logits.contiguous()
        return logits.log_softmax(1).unflatten(0, (self.draws, -1)).logsumexp(0) - math.log(self.draws)
