"""Self-supervised online adversarial purification (Shi et al. 2021), for the weights of Mishne-Lab/SOAP."""

from pathlib import Path

import torch
import torch.nn.functional as F
from public_models import Normalize, restored
from torch import Tensor, nn


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1), nn.BatchNorm2d(outputs)
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut.extend([nn.Conv2d(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)])

    def forward(self, x: Tensor) -> Tensor:
        out = self.bn2(self.conv2(F.relu(self.bn1(self.conv1(x)))))
        return F.relu(out + self.shortcut(x))


class _ResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.normalize = Normalize([0.4914, 0.4822, 0.4465], [0.2023, 0.1994, 0.2010])
        self.conv1, self.bn1 = nn.Conv2d(3, 16, 3, 1, 1), nn.BatchNorm2d(16)
        self.layer1 = nn.Sequential(_Block(16, 16), _Block(16, 16))
        self.layer2 = nn.Sequential(_Block(16, 32), _Block(32, 32))
        self.layer3 = nn.Sequential(_Block(32, 64), _Block(64, 64))
        self.linear = nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = F.relu(self.bn1(self.conv1(self.normalize(x))))
        return self.linear(self.layer3(self.layer2(self.layer1(x))).mean((2, 3)))


class SOAP(nn.Module):
    """Moves the batch until the classifier agrees with itself on a flipped crop, and then classifies it.

    The paper tries eleven budgets, of 0 to 10 steps' length, and takes five steps inside each. A budget of k steps
    binds only after step k, so each search here resumes from the last one's free steps, and those above five are left
    out. The result is the same.
    """

    def __init__(self, classifier: nn.Module, step_size: float = 4 / 255, steps: int = 5) -> None:
        super().__init__()
        self.classifier, self.step_size, self.steps = classifier, step_size, steps

    def inconsistency(self, x: Tensor) -> Tensor:
        """The self-supervised loss, averaged over the batch."""
        view = F.interpolate(x.flip(3)[:, :, 2:30, 2:30], size=32)
        return F.mse_loss(self.classifier(x), self.classifier(view))

    @torch.enable_grad()
    def descend(self, x: Tensor, delta: Tensor, budget: float) -> Tensor:
        """One sign step down the loss."""
        delta = delta.detach().requires_grad_()
        (grad,) = torch.autograd.grad(self.inconsistency(x + delta), delta)
        delta = (delta.detach() - self.step_size * grad.sign()).clamp(-budget, budget)
        return (x + delta).clamp(0, 1) - x

    def purify(self, x: Tensor) -> Tensor:
        """The change with the least loss, over all budgets."""
        free = torch.zeros_like(x)
        candidates = [free]
        for k in range(1, self.steps + 1):
            delta = free = self.descend(x, free, k * self.step_size)
            for _ in range(self.steps - k):
                delta = self.descend(x, delta, k * self.step_size)
            candidates.append(delta)
        with torch.no_grad():
            losses = torch.stack([self.inconsistency(x + delta) for delta in candidates])
        return candidates[int(losses.argmin())]

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(x + self.purify(x.detach()))


def soap(path: Path) -> nn.Module:
    """SOAP around its authors' CIFAR-10 ResNet."""
    return SOAP(restored(_ResNet(), path)).eval()
