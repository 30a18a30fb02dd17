"""Models with known robustness and an honest gradient, and ways to hide a model's gradient."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from neurobust.networks import ResNet
from neurobust.storage.checkpoints import read_tensors


def restored(net: nn.Module, path: Path) -> nn.Module:
    """The network with the weights in a file, in eval mode."""
    net.load_state_dict(read_tensors(path))
    return net.eval()


class Normalize(nn.Module):
    """Subtracts each channel's mean, and divides by its standard deviation."""

    def __init__(self, mean: list[float], std: list[float]) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.tensor(mean).view(-1, 1, 1), persistent=False)
        self.std = nn.Buffer(torch.tensor(std).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        return (images - self.mean) / self.std


def small_cnn(channels: int = 1, side: int = 28, width: int = 16, kernel: int = 4, hidden: int = 100) -> nn.Sequential:
    """Two strided convolutions and two dense layers: the usual network of papers on verification."""
    return nn.Sequential(
        nn.Conv2d(channels, width, kernel, 2, (kernel - 1) // 2),
        nn.ReLU(),
        nn.Conv2d(width, 2 * width, kernel, 2, (kernel - 1) // 2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(2 * width * (side // 4) ** 2, hidden),
        nn.ReLU(),
        nn.Linear(hidden, 10),
    )


def cnn_a_mnist(path: Path) -> nn.Module:
    """Wong and Kolter's (2018) certified net, or CNN-A of Verified-Intelligence/alpha-beta-CROWN: one shape."""
    return restored(small_cnn(), path)


def tiny_mnist(path: Path) -> nn.Module:
    """The tiny MNIST net of Verified-Intelligence/alpha-beta-CROWN."""
    return restored(small_cnn(width=4, kernel=5, hidden=128), path)


def cnn_a_cifar10(path: Path) -> nn.Module:
    """The CIFAR-10 CNN-A of Verified-Intelligence/alpha-beta-CROWN."""
    normalize = Normalize([0.4914, 0.4824, 0.4467], [0.2471, 0.2435, 0.2616])
    return nn.Sequential(normalize, restored(small_cnn(3, 32), path)).eval()


class _TwoLayers(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.W1, self.B1 = nn.Parameter(torch.empty(784, 500)), nn.Parameter(torch.empty(500))
        self.W2, self.B2 = nn.Parameter(torch.empty(500, 10)), nn.Parameter(torch.empty(10))

    def forward(self, images: Tensor) -> Tensor:
        return torch.relu(images.flatten(1) @ self.W1 + self.B1) @ self.W2 + self.B2


def raghunathan_mnist(path: Path) -> nn.Module:
    """The certified net of Raghunathan et al. (2018)."""
    return restored(_TwoLayers(), path)


def adversarial_resnet(path: Path) -> nn.Module:
    """A narrow ResNet-18 after two epochs of the preset `baseline/adversarial-small`."""
    return restored(ResNet(18, 16, small_stem=True), path)


def trades_mnist(path: Path) -> nn.Module:
    """The MNIST model of TRADES (Zhang et al. 2019; yaodongyu/TRADES)."""
    net = nn.Sequential()
    for inputs, outputs in ((1, 32), (32, 64)):
        net.extend(
            [nn.Conv2d(inputs, outputs, 3), nn.ReLU(), nn.Conv2d(outputs, outputs, 3), nn.ReLU(), nn.MaxPool2d(2)]
        )
    net.extend([nn.Flatten(), nn.Linear(1024, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)])
    net.load_state_dict(dict(zip(net.state_dict(), read_tensors(path).values(), strict=True)))
    return net.eval()


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.stride, self.padding = outputs // inputs, (outputs - inputs) // 2
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, self.stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        shortcut = F.pad(x[:, :, :: self.stride, :: self.stride], (0, 0, 0, 0, self.padding, self.padding))
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + shortcut).relu()


class ResNet20(nn.Module):
    """Idelbayev's CIFAR-10 ResNet-20 (akamaster/pytorch_resnet_cifar10)."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 16, 3, 1, 1, bias=False), nn.BatchNorm2d(16)
        self.layer1, self.layer2, self.layer3 = (
            nn.Sequential(_Block(inputs, width), _Block(width, width), _Block(width, width))
            for inputs, width in ((16, 16), (16, 32), (32, 64))
        )
        self.linear = nn.Linear(64, 10)
        weights = read_tensors(path)["state_dict"]
        self.load_state_dict({key.removeprefix("module."): value for key, value in weights.items()})
        self.eval()

    def forward(self, images: Tensor) -> Tensor:
        mean, deviation = images.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        x = self.bn1(self.conv1((images - mean) / deviation)).relu()
        return self.linear(self.layer3(self.layer2(self.layer1(x))).mean((2, 3)))


MASKS = {
    "detached input": lambda net, x: net(x.detach()),
    "NaN gradients": lambda net, x: net(x + 0 * (x - x).sqrt()),
    "32-level rounding": lambda net, x: net((31 * x).round() / 31),
    "logits x 1000": lambda net, x: 1000 * net(x),
    "logit noise": lambda net, x: (logits := net(x)) + 0.1 * torch.randn_like(logits),
}


class Masked(nn.Module):
    """A model behind one of `MASKS`: no more robust, but harder to attack."""

    def __init__(self, net: nn.Module, mask: str) -> None:
        super().__init__()
        self.net, self.mask = net, mask

    def forward(self, images: Tensor) -> Tensor:
        return MASKS[self.mask](self.net, images)
