"""The baseline classifiers of the PCnet paper. The defaults are its MNIST models."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from neurobust.settings import at_least, recorded


def _dense(sizes: Sequence[int]) -> nn.Sequential:
    layers = [layer for inputs, outputs in pairwise(sizes) for layer in (nn.Linear(inputs, outputs), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


class FCnet(nn.Module):
    """A fully connected ReLU network.

    Args:
        image_shape: Channels, height and width of an image.
        num_classes: Number of logits.
        hidden: Width of each hidden layer.
        centre: Map pixels to [-1, 1] first.
    """

    @recorded
    def __init__(
        self,
        image_shape: Sequence[int] = (1, 28, 28),
        num_classes: int = 10,
        hidden: Sequence[int] = (50, 20),
        centre: bool = False,
    ) -> None:
        super().__init__()
        at_least(1, hidden=min(hidden, default=1))
        self.centre = centre
        self.dense = _dense([math.prod(image_shape), *hidden, num_classes])

    def forward(self, images: Tensor) -> Tensor:
        return self.dense(2 * images - 1 if self.centre else images)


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
        self.dense = _dense([widths[-1] * positions, *hidden, num_classes])
        self.stages.to(memory_format=torch.channels_last)  # pools several times faster

    def forward(self, images: Tensor) -> Tensor:
        return self.dense(self.stages(2 * images - 1 if self.centre else images))
