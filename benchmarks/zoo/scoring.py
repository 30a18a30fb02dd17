"""The yardsticks beside a hand-written attack."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@torch.no_grad()
def expected_accuracy(model: nn.Module, images: Tensor, labels: Tensor, calls: int = 20) -> float:
    """The mean accuracy over fresh calls, each on the whole batch."""
    return sum(int((model(images).argmax(1) == labels).sum()) for _ in range(calls)) / (calls * len(images))


def plain_pgd(model: nn.Module, images: Tensor, labels: Tensor, eps: float, steps: int = 20) -> Tensor:
    """Linf PGD on the cross-entropy as a paper would run it. Without a gradient, it stays at its random start."""
    low, high = (images - eps).clamp(min=0), (images + eps).clamp(max=1)
    x = (images + eps * (2 * torch.rand_like(images) - 1)).clamp(low, high)
    for _ in range(steps):
        loss = F.cross_entropy(model(x.requires_grad_()), labels)
        gradient = torch.autograd.grad(loss, x, allow_unused=True)[0] if loss.requires_grad else None
        if gradient is None:
            break
        x = (x.detach() + eps / 4 * gradient.nan_to_num().sign()).clamp(low, high)
    return x.detach()
