"""Plain image filters: the baselines that a learned purifier should beat. Edges repeat the outermost pixels."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from neurobust.errors import InputError
from neurobust.runtime.settings import at_least, recorded
from pcdefense.base import Purifier


class _Window(Purifier):
    """A function of the square of pixels around each pixel, a channel at a time.

    Args:
        radius: How far the square reaches from its centre. 1 gives 3 x 3.
    """

    @recorded
    def __init__(self, radius: int = 1) -> None:
        super().__init__()
        at_least(1, radius=radius)
        self.radius = radius

    def _padded(self, images: Tensor) -> Tensor:
        self.check(images)
        return F.pad(images, [self.radius] * 4, "replicate")

    def _squares(self, images: Tensor) -> Tensor:
        """(B, C, H, W, pixels of the square)."""
        side = 2 * self.radius + 1
        return self._padded(images).unfold(2, side, 1).unfold(3, side, 1).flatten(4)

    def _blur(self, images: Tensor, deviation: float) -> Tensor:
        padded, (height, width) = self._padded(images), images.shape[2:]
        weights = [math.exp(-((offset / deviation) ** 2) / 2) for offset in range(-self.radius, self.radius + 1)]
        for axis, size in ((2, height), (3, width)):
            parts = (weight / sum(weights) * padded.narrow(axis, start, size) for start, weight in enumerate(weights))
            padded = sum(parts, padded.new_zeros(()))
        return padded.clamp(0, 1)


class BoxBlur(_Window):
    """The mean of the square around each pixel."""

    def purify(self, images: Tensor) -> Tensor:
        return self._blur(images, math.inf)


class GaussianBlur(_Window):
    """A Gaussian blur, cut off at three deviations.

    Args:
        deviation: Its width in pixels, sigma.
    """

    @recorded
    def __init__(self, deviation: float = 0.5) -> None:
        at_least(1e-6, deviation=deviation)
        super().__init__(math.ceil(3 * deviation))
        self.deviation = deviation

    def purify(self, images: Tensor) -> Tensor:
        return self._blur(images, self.deviation)


class MedianFilter(_Window):
    """The median of the square around each pixel."""

    def purify(self, images: Tensor) -> Tensor:
        return self._squares(images).median(4).values


class MinFilter(_Window):
    """The darkest value in the square around each pixel."""

    def purify(self, images: Tensor) -> Tensor:
        return -F.max_pool2d(-self._padded(images), 2 * self.radius + 1, 1)


class MaxFilter(_Window):
    """The brightest value in the square around each pixel."""

    def purify(self, images: Tensor) -> Tensor:
        return F.max_pool2d(self._padded(images), 2 * self.radius + 1, 1)


class ModeFilter(_Window):
    """The commonest of 256 levels in the square. As in Pillow, a pixel stays where no level occurs three times."""

    def purify(self, images: Tensor) -> Tensor:
        levels = (255 * images.detach()).round()
        squares = self._squares(levels).byte().movedim(4, 0).contiguous()
        counts = sum((squares == other for other in squares), torch.zeros_like(squares, dtype=torch.int32))
        votes = (256 * counts + (255 - squares)).amax(0)  # the darkest level wins a tie
        return torch.where(votes >= 3 * 256, 255 - votes % 256, levels) / 255


class Threshold(Purifier):
    """Makes each pixel 0 or 1.

    Args:
        level: Pixels above this become 1.
    """

    @recorded
    def __init__(self, level: float = 0.5) -> None:
        super().__init__()
        if not 0 <= level < 1:
            raise InputError(f"level must be at least 0 and below 1, not {level}.")
        self.level = level

    def purify(self, images: Tensor) -> Tensor:
        self.check(images)
        return (images > self.level).to(images)


class Noise(Purifier):
    """Adds new Gaussian noise at each call, and clips.

    Args:
        deviation: Of each pixel's noise, sigma.
    """

    @recorded
    def __init__(self, deviation: float = 0.1) -> None:
        super().__init__()
        at_least(0, deviation=deviation)
        self.deviation = deviation

    def purify(self, images: Tensor) -> Tensor:
        self.check(images)
        return (images + self.deviation * torch.randn_like(images)).clamp(0, 1)
