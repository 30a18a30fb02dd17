"""Defences that change a network's activations or its output."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from public_models import small_cnn
from torch import Tensor, nn

from zoo.training import Networks


def _cnn_with(activation: Callable[[], nn.Module]) -> nn.Sequential:
    return nn.Sequential(*(activation() if isinstance(layer, nn.ReLU) else layer for layer in small_cnn()))


class LocalWinner(nn.Module):
    """Stochastic local winner-takes-all (Panousis et al. 2021): of each pair of channels, a random one passes."""

    def forward(self, x: Tensor) -> Tensor:
        temperature = 0.67 if self.training else 0.01
        blocks = x.reshape(len(x), 2, -1)
        gumbel = -torch.log(-torch.log(torch.rand_like(blocks).clamp(1e-8, 1 - 1e-7)))
        winners = F.softmax((F.log_softmax(blocks, 1) + gumbel) / temperature, 1)
        return (blocks * winners).reshape(x.shape)


def local_winners(networks: Networks) -> nn.Module:
    """A CNN of competing units, with a stage more than the others."""

    def make() -> nn.Module:
        net = _cnn_with(LocalWinner)
        return net[:4] + nn.Sequential(nn.Conv2d(32, 32, 3, 1, 1), LocalWinner()) + net[4:]

    return networks.trained("local-winners", make)


class KWinners(nn.Module):
    """k-winners-take-all (Xiao et al. 2020): only the largest activations of a layer pass."""

    def __init__(self, sparsity: float = 0.1) -> None:
        super().__init__()
        self.sparsity = sparsity

    def threshold(self, x: Tensor) -> Tensor:
        """The k-th largest activation for each image."""
        k = int(self.sparsity * x[0].numel())
        return x.flatten(1).topk(k, dim=1)[0][:, -1].view(-1, *[1] * (x.dim() - 1))

    def forward(self, x: Tensor) -> Tensor:
        return (x >= self.threshold(x)).to(x) * x


def k_winners(networks: Networks) -> nn.Module:
    """A CNN in which a tenth of each layer is active."""
    return networks.trained("k-winners", lambda: _cnn_with(KWinners))


class PrunedNet(nn.Module):
    """Stochastic activation pruning (Dhillon et al. 2018): keeps a sample of activations, drawn by their size."""

    def __init__(self, net: nn.Module, fraction: float = 0.15) -> None:
        super().__init__()
        self.net, self.fraction = net, fraction

    def prune(self, h: Tensor) -> Tensor:
        """Zeroes the activations that are not drawn, and scales the rest so that the mean stays."""
        flat = h.flatten(1)
        draws = int(self.fraction * flat.shape[1])
        p = flat.abs() / (flat.abs().sum(1, keepdim=True) + 1e-12)
        keep = 1 - (1 - p) ** draws
        return (flat * torch.bernoulli(keep) / (keep + 1e-6)).view_as(h)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.net.children():
            x = layer(x)
            if isinstance(layer, nn.ReLU):
                x = self.prune(x)
        return x


def activation_pruning(networks: Networks) -> nn.Module:
    """The ordinary CNN, pruned at random after it is trained."""
    return PrunedNet(networks.trained("cnn", small_cnn))


class SaturatedNet(nn.Module):
    """A sigmoid network whose units are driven into saturation, after Nayebi and Ganguli (2017)."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 16, 4, 2, 1), nn.Conv2d(16, 32, 4, 2, 1)
        self.fc1, self.fc2 = nn.Linear(1568, 100), nn.Linear(100, 10)

    def forward(self, x: Tensor, gain: float = 1000.0) -> Tensor:
        x = torch.sigmoid(gain * self.conv1(2 * x - 1)) - 0.5
        x = torch.sigmoid(gain * self.conv2(x)) - 0.5
        x = torch.sigmoid(gain * self.fc1(x.flatten(1))) - 0.5
        return self.fc2(x)


def saturated_sigmoids(networks: Networks) -> nn.Module:
    """The gain rises from 1 to 20 during training, and is 1,000 after it."""
    return networks.trained(
        "saturated", SaturatedNet, lambda net, x, y, progress: F.cross_entropy(net(x, 20**progress), y)
    )


def distillation(networks: Networks, temperature: float = 100.0) -> nn.Module:
    """Defensive distillation (Papernot et al. 2016): a student taught at a high temperature answers at 1."""
    teacher = networks.trained("cnn", small_cnn)

    def imitation(net: nn.Module, images: Tensor, labels: Tensor, progress: float) -> Tensor:
        with torch.no_grad():
            soft_labels = teacher(images).softmax(1)
        return F.cross_entropy(net(images) / temperature, soft_labels)

    return nn.Sequential(networks.trained("student", small_cnn, imitation), nn.Softmax(1))
