"""Defences whose neurons are binary, spike or compete, with the habits of their authors' code."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.training import Networks


def binarize(weight: Tensor) -> Tensor:
    """The signs of the weights, which are trained as real numbers."""
    return weight + (weight.sign() - weight).detach()


class BinarizeConv2d(nn.Conv2d):
    """A convolution of signs with signs. The first layer takes the pixels as they are."""

    def forward(self, input: Tensor) -> Tensor:
        if input.size(1) != 1:
            input.data = input.data.sign()
        return F.conv2d(input, binarize(self.weight), self.bias, self.stride, self.padding)


class BinarizeLinear(nn.Linear):
    """A product of signs with signs."""

    def forward(self, input: Tensor) -> Tensor:
        input.data = input.data.sign()
        return F.linear(input, binarize(self.weight), self.bias)


class BinaryNet(nn.Module):
    """A binarised network (Hubara et al. 2016), which Galloway et al. (2018) put forward as a defence."""

    def __init__(self) -> None:
        super().__init__()
        self.features = nn.Sequential(
            *(BinarizeConv2d(1, 16, 4, 2, 1), nn.BatchNorm2d(16), nn.Hardtanh()),
            *(BinarizeConv2d(16, 32, 4, 2, 1), nn.BatchNorm2d(32), nn.Hardtanh()),
        )
        self.classifier = nn.Sequential(
            *(BinarizeLinear(32 * 7 * 7, 128), nn.BatchNorm1d(128), nn.Hardtanh()),
            *(BinarizeLinear(128, 10), nn.BatchNorm1d(10), nn.LogSoftmax(1)),
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.features(x)
        return self.classifier(x.view(-1, 32 * 7 * 7))


def binary_net(networks: Networks) -> nn.Module:
    """Trained with the straight-through gradient."""
    return networks.trained("binary-net", BinaryNet)


class Spike(torch.autograd.Function):
    """Fires above the threshold. Its gradient is a damped triangle around it."""

    @staticmethod
    def forward(ctx: Any, excess: Tensor) -> Tensor:
        ctx.save_for_backward(excess)
        out = torch.zeros_like(excess)
        out[excess > 0] = 1.0
        return out

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        (excess,) = ctx.saved_tensors
        return grad_output.clone() * 0.3 * F.threshold(1.0 - excess.abs(), 0, 0)


def poisson_spikes(image: Tensor) -> Tensor:
    """One time step of a rate code: each pixel fires with its brightness as the probability."""
    return torch.mul(torch.le(torch.rand_like(image), image.abs()).float(), torch.sign(image))


class SpikingNet(nn.Module):
    """Leaky integrate-and-fire neurons on a Poisson rate code (Sharmin et al. 2020)."""

    def __init__(self, timesteps: int = 10, leak: float = 0.95, threshold: float = 1.0) -> None:
        super().__init__()
        self.timesteps, self.leak, self.threshold = timesteps, leak, threshold
        self.fc1, self.fc2 = nn.Linear(784, 128, bias=False), nn.Linear(128, 10, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        self.membrane = torch.zeros(x.size(0), 128, device=x.device)
        output = torch.zeros(x.size(0), 10, device=x.device)
        for _ in range(self.timesteps):
            self.membrane = self.leak * self.membrane + self.fc1(poisson_spikes(x).view(x.size(0), -1))
            excess = self.membrane / self.threshold - 1.0
            output += self.fc2(Spike.apply(excess))
            self.membrane = self.membrane - self.threshold * (excess > 0).float()
        self.membrane = self.membrane.detach()
        return output / self.timesteps


def spiking_net(networks: Networks) -> nn.Module:
    """Trained by backpropagation through time."""
    return networks.trained("spiking-net", SpikingNet)


class LocalCompetition(nn.Module):
    """Sparse coding by the locally competitive algorithm with a hard threshold, as in LCANets (Teti et al. 2022)."""

    def __init__(self, atoms: int = 128, threshold: float = 0.5, tau: float = 8.0, iterations: int = 30) -> None:
        super().__init__()
        self.threshold, self.tau, self.iterations = threshold, tau, iterations
        self.weights = nn.Parameter(torch.rand(atoms, 784) ** 8)

    def dictionary(self) -> Tensor:
        """The atoms at unit length."""
        return F.normalize(self.weights)

    def forward(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            atoms = self.dictionary()
            drive = x.view(x.shape[0], -1) @ atoms.T
            inhibition = (atoms @ atoms.T).fill_diagonal_(0)
            states = torch.zeros_like(drive)
            for _ in range(self.iterations):
                active = F.threshold(states, self.threshold, 0.0)
                states += (drive - states - active @ inhibition) / self.tau
        return F.threshold(states, self.threshold, 0.0)


def sparse_coding(networks: Networks) -> nn.Module:
    """The dictionary learns to reconstruct the images, and a perceptron to classify their codes."""

    def make() -> nn.Module:
        return nn.Sequential(LocalCompetition(), nn.Sequential(nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 10)))

    def objective(net: Any, images: Tensor, labels: Tensor, progress: float) -> Tensor:
        codes = net[0](images)
        return F.mse_loss(codes @ net[0].dictionary(), images.flatten(1)) + F.cross_entropy(net[1](codes), labels)

    return networks.trained("sparse-coding", make, objective)
