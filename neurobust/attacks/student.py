"""The small, smooth network that is taught to imitate the model under attack."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from neurobust.runtime.devices import bfloat16_where_fast

_BATCH_SIZE = 64
_LEARNING_RATE = 0.015
_MAP_WEIGHT = 3.0  # of the error at each position, against that of the logits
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
        self.sides = tuple(self.features.eval()(torch.zeros(1, *shape)).shape[2:])
        height, across = (math.ceil(side / _GRID) for side in self.sides)
        # Adaptive pooling would say the same, but has no repeatable backward pass on a GPU.
        self.pool = nn.Sequential(nn.AvgPool2d((height, across), ceil_mode=True), nn.Flatten())
        self.by_position = nn.Conv2d(4 * width, num_classes, 1)
        self.by_region = nn.Linear(4 * width * math.prod(min(side, _GRID) for side in self.sides), num_classes)
        nn.init.zeros_(self.by_region.weight)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: Tensor) -> Tensor:
        return self._scores(images)[0]

    def _scores(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The logits, and class scores at each position."""
        with bfloat16_where_fast(images.device):
            features = self.features((2 * images - 1).contiguous(memory_format=torch.channels_last))
        maps = self.by_position(features := features.float())
        return maps.mean((2, 3)) + self.by_region(self.pool(features)) / _GRID**4, maps

    def learn(self, images: Tensor, answers: Tensor, maps: Tensor | None, examples: int) -> dict[str, Tensor]:
        """Lowers the squared error against the model's centred logits and any score maps. Returns the new weights."""
        device, steps = self.by_region.weight.device, math.ceil(examples / _BATCH_SIZE)
        optimizer = torch.optim.AdamW(self.parameters(), _LEARNING_RATE, weight_decay=0.05, fused=True)
        self.train()

        def placed(rows: Tensor) -> Tensor:
            return rows.to(device, non_blocking=True).float()

        for step in range(steps):
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * min((step + 1) / 20, 1) * (1 - step / steps)
            batch = torch.randint(len(images), (_BATCH_SIZE,))
            logits, by_position = self._scores(placed(images[batch]))
            loss = F.mse_loss(logits, placed(answers[batch]))
            (loss if maps is None else loss + _MAP_WEIGHT * F.mse_loss(by_position, placed(maps[batch]))).backward()
            optimizer.step()
            optimizer.zero_grad()
        return {name: weight.cpu() for name, weight in self.eval().state_dict().items()}
