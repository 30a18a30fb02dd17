"""Two published models with known robustness, and ways to hide a model's gradient."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def trades_mnist(path: Path) -> nn.Module:
    """The MNIST model of TRADES (Zhang et al. 2019; yaodongyu/TRADES)."""
    net = nn.Sequential()
    for inputs, outputs in ((1, 32), (32, 64)):
        net.extend(
            [nn.Conv2d(inputs, outputs, 3), nn.ReLU(), nn.Conv2d(outputs, outputs, 3), nn.ReLU(), nn.MaxPool2d(2)]
        )
    net.extend([nn.Flatten(), nn.Linear(1024, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)])
    net.load_state_dict(dict(zip(net.state_dict(), torch.load(path, map_location="cpu").values(), strict=True)))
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
        weights = torch.load(path, map_location="cpu")["state_dict"]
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
