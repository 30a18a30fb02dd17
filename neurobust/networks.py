"""The papers' baseline classifiers. The defaults are the PCnet paper's MNIST models and the OPL paper's ResNet-50."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from neurobust.runtime.settings import at_least, one_of, recorded

_RESNET_BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3)}


class CNN(nn.Module):
    """Stages of convolution, ReLU and 2 x 2 max-pooling, then a fully connected ReLU network.

    Args:
        image_shape: Channels, height and width of an image.
        num_classes: Number of logits.
        channels: Width of each stage.
        kernel_size: Side of each convolution's kernel.
        hidden: Width of each hidden fully connected layer.
        centre: Map pixels to [-1, 1] first.
    """

    @recorded
    def __init__(
        self,
        image_shape: Sequence[int] = (1, 28, 28),
        num_classes: int = 10,
        channels: Sequence[int] = (5, 10),
        kernel_size: int = 5,
        hidden: Sequence[int] = (32,),
        centre: bool = False,
    ) -> None:
        super().__init__()
        at_least(1, channels=min(channels, default=1), kernel_size=kernel_size, hidden=min(hidden, default=1))
        self.centre = centre
        widths = [image_shape[0], *channels]
        self.stages = nn.Sequential()
        for inputs, outputs in pairwise(widths):
            convolution = nn.Conv2d(inputs, outputs, kernel_size, padding="same")
            self.stages.extend([convolution, nn.MaxPool2d(2, ceil_mode=True), nn.ReLU()])
        positions = math.prod(math.ceil(side / 2 ** len(channels)) for side in image_shape[1:])
        sizes = pairwise([widths[-1] * positions, *hidden, num_classes])
        layers = [layer for size in sizes for layer in (nn.Linear(*size), nn.ReLU())]
        self.dense = nn.Sequential(nn.Flatten(), *layers[:-1])
        self.stages.to(memory_format=torch.channels_last)  # pools several times faster

    def forward(self, images: Tensor) -> Tensor:
        return self.dense(self.stages(2 * images - 1 if self.centre else images))


class FCnet(CNN):
    """A fully connected ReLU network: a CNN without stages."""

    @recorded
    def __init__(
        self,
        image_shape: Sequence[int] = (1, 28, 28),
        num_classes: int = 10,
        hidden: Sequence[int] = (50, 20),
        centre: bool = False,
    ) -> None:
        super().__init__(image_shape, num_classes, channels=(), hidden=hidden, centre=centre)


def _normalised(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out", nonlinearity="relu")
    return [convolution, nn.BatchNorm2d(outputs)]


class _Residual(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        self.outputs = 4 * width if bottleneck else width
        layers = (
            [(inputs, width, 1, 1), (width, width, 3, stride), (width, self.outputs, 1, 1)]
            if bottleneck
            else [(inputs, width, 3, stride), (width, width, 3, 1)]
        )
        parts = [part for layer in layers for part in (*_normalised(*layer), nn.ReLU(inplace=True))]
        self.branch = nn.Sequential(*parts[:-1])
        reshaped = stride > 1 or inputs != self.outputs
        self.shortcut = nn.Sequential(*(_normalised(inputs, self.outputs, 1, stride) if reshaped else ()))

    def forward(self, x: Tensor) -> Tensor:
        return (self.branch(x) + self.shortcut(x)).relu_()


class ResNet(nn.Module):
    """A residual network (He et al.), built and initialised as torchvision's. It maps pixels to [-1, 1] first.

    Args:
        depth: 18, 34, 50 or 101.
        channels: Width of the first stage. Each of the other three doubles it.
        num_classes: Number of logits.
        in_channels: Channels of an image.
        small_stem: Begin with a 3 x 3 convolution that keeps the resolution, as is usual on CIFAR. ImageNet's stem
            shrinks the image to a quarter of its side.
    """

    @recorded
    def __init__(
        self, depth: int = 50, channels: int = 64, num_classes: int = 10, in_channels: int = 3, small_stem: bool = False
    ) -> None:
        super().__init__()
        at_least(1, channels=channels, in_channels=in_channels)
        at_least(2, num_classes=num_classes)
        one_of(_RESNET_BLOCKS, depth=depth)
        size, stride, pooling = (3, 1, []) if small_stem else (7, 2, [nn.MaxPool2d(3, 2, 1)])
        self.stem = nn.Sequential(*_normalised(in_channels, channels, size, stride), nn.ReLU(inplace=True), *pooling)
        self.blocks, self.feature_dim = nn.Sequential(), channels
        for stage, count in enumerate(_RESNET_BLOCKS[depth]):
            for index in range(count):
                block = _Residual(self.feature_dim, channels * 2**stage, 2 if stage and not index else 1, depth >= 50)
                self.blocks.append(block)
                self.feature_dim = block.outputs
        self.head = nn.Linear(self.feature_dim, num_classes)
        # On a CPU, torch's gradient of a narrow channels-last 1 x 1 convolution at stride 2 corrupts memory.
        self._layout = torch.contiguous_format if channels % 8 else torch.channels_last

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features(images))

    def suits_bfloat16(self, attacked: bool) -> bool:
        return True

    def features(self, images: Tensor) -> Tensor:
        """The last block's output, averaged over positions."""
        return self.blocks(self.stem((2 * images - 1).contiguous(memory_format=self._layout))).mean((2, 3))
