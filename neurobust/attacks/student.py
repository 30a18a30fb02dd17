"""The small, smooth network that is taught to imitate the model under attack."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_BATCH_SIZE = 64
_LEARNING_RATE = 6e-3
_GRID = 2  # models are seldom blind to position, and a student that pools over the whole image transfers worse


def _convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, (size - 1) // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU(inplace=True))


class _Stage(nn.Module):
    """Halves the map, then adds one residual convolution."""

    def __init__(self, inputs: int, outputs: int, size: int = 3) -> None:
        super().__init__()
        self.halve, self.refine = _convolution(inputs, outputs, size, stride=2), _convolution(outputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = self.halve(x)
        return x + self.refine(x)


class Student(nn.Module):
    """Three stages, and one more for each doubling of the image beyond 32 pixels."""

    def __init__(self, shape: torch.Size, num_classes: int, width: int) -> None:
        super().__init__()
        extra = max(round(math.log2(max(shape[1:]) / 32)), 0)
        self.features = nn.Sequential(
            _Stage(shape[0], width, 6 if min(shape[1:]) > 1 else 3),  # a multiple of the stride leaves no checkerboard
            _Stage(width, 2 * width),
            *(_Stage(2 * width, 2 * width) for _ in range(extra)),
            _Stage(2 * width, 4 * width),
        )
        sides = self.features.eval()(torch.zeros(1, *shape)).shape[2:]
        height, across = (math.ceil(side / _GRID) for side in sides)
        # Adaptive pooling would say the same, but has no repeatable backward pass on a GPU.
        self.features.extend([nn.AvgPool2d((height, across), ceil_mode=True), nn.Flatten()])
        self.head = nn.Linear(4 * width * math.prod(min(side, _GRID) for side in sides), num_classes)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        return self.head(self.features((2 * images - 1).contiguous(memory_format=torch.channels_last)))

    def learn(self, images: Tensor, answers: Tensor, examples: int) -> dict[str, Tensor]:
        """Lowers the squared error against the model's centred logits, and returns the new weights."""
        device, steps = self.head.weight.device, math.ceil(examples / _BATCH_SIZE)
        optimizer = torch.optim.AdamW(self.parameters(), _LEARNING_RATE, weight_decay=0.05, fused=True)
        self.train()
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min((step + 1) / 20, 1) * (1 - step / steps)
            batch = torch.randint(len(images), (_BATCH_SIZE,))
            F.mse_loss(self(images[batch].to(device, torch.float32)), answers[batch].to(device)).backward()
            optimizer.step()
            optimizer.zero_grad()
        return {name: weight.cpu() for name, weight in self.eval().state_dict().items()}
