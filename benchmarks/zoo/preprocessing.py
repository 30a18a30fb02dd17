"""Defences that transform an image before a network sees it."""

import io
import random

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from public_models import ResNet20, small_cnn
from scipy import ndimage
from torch import Tensor, nn

from zoo.training import Networks


class Thermometer(nn.Module):
    """Thermometer encoding (Buckman et al. 2018): channel i says whether the pixel is above level i."""

    def __init__(self, levels: int) -> None:
        super().__init__()
        self.levels = levels

    def forward(self, x: Tensor) -> Tensor:
        index = (x[:, 0] * self.levels).long().clamp(0, self.levels - 1)
        code = F.one_hot(index, self.levels).flip(-1).cumsum(-1).flip(-1)
        return code.permute(0, 3, 1, 2).float()


def thermometer(networks: Networks) -> nn.Module:
    """A CNN trained on a code of ten levels."""
    return networks.trained("thermometer", lambda: nn.Sequential(Thermometer(10), small_cnn(10)))


class BitDepth(nn.Module):
    """Feature squeezing (Xu et al. 2018): rounds each pixel to a few bits."""

    def __init__(self, bits: int) -> None:
        super().__init__()
        self.top = 2**bits - 1

    def forward(self, x: Tensor) -> Tensor:
        return torch.round(x * self.top) / self.top


def bit_depth(networks: Networks) -> nn.Module:
    """The ordinary CNN behind three bits."""
    return nn.Sequential(BitDepth(3), networks.trained("cnn", small_cnn))


class MedianSmoothing(nn.Module):
    """Spatial smoothing (Xu et al. 2018) with SciPy's 3 x 3 median filter."""

    def __init__(self, classifier: nn.Module) -> None:
        super().__init__()
        self.classifier = classifier

    def forward(self, x: Tensor) -> Tensor:
        smooth = ndimage.median_filter(x.detach().cpu().numpy(), size=(1, 1, 3, 3), mode="reflect")
        return self.classifier(torch.from_numpy(smooth).to(x.device))


def median_filter(networks: Networks) -> nn.Module:
    """The ordinary CNN behind a median filter."""
    return MedianSmoothing(networks.trained("cnn", small_cnn))


class JpegResizePad(nn.Module):
    """JPEG compression (Guo et al. 2018), then a random resize and random padding (Xie et al. 2018)."""

    def __init__(self, classifier: nn.Module, smallest: int, padded: int, quality: int = 75) -> None:
        super().__init__()
        self.classifier, self.smallest, self.padded, self.quality = classifier, smallest, padded, quality

    def compress(self, batch: Tensor) -> Tensor:
        """Each image after a round trip through a JPEG file."""
        decoded = []
        for pixels in batch.detach().mul(255).round().byte().permute(0, 2, 3, 1).cpu().numpy():
            file = io.BytesIO()
            Image.fromarray(pixels.squeeze()).save(file, format="JPEG", quality=self.quality)
            decoded.append(np.asarray(Image.open(file)).reshape(pixels.shape))
        return torch.tensor(np.stack(decoded), device=batch.device).permute(0, 3, 1, 2) / 255

    def resize_and_pad(self, batch: Tensor) -> Tensor:
        """Each image at a size and place of its own."""
        placed = []
        for image in batch.split(1):
            size = random.randint(self.smallest, self.padded)
            spare = self.padded - size
            left, top = random.randint(0, spare), random.randint(0, spare)
            resized = F.interpolate(image, size=size, mode="bilinear")
            placed.append(F.pad(resized, (left, spare - left, top, spare - top)))
        return torch.cat(placed)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(self.resize_and_pad(self.compress(x)))


def jpeg_resize_pad(networks: Networks) -> nn.Module:
    """Around ResNet-20, or without published weights around the ordinary CNN."""
    if networks.models is None:
        return JpegResizePad(networks.trained("cnn", small_cnn), 25, 28)
    return JpegResizePad(ResNet20(networks.models / "resnet20-cifar10.pt"), 32, 36)


class MajorityVote(nn.Module):
    """Randomised smoothing (Cohen et al. 2019): each class's share of the votes of noisy copies."""

    def __init__(self, classifier: nn.Module, sigma: float, copies: int = 8) -> None:
        super().__init__()
        self.classifier, self.sigma, self.copies = classifier, sigma, copies

    def forward(self, x: Tensor) -> Tensor:
        batch = x.repeat_interleave(self.copies, 0)
        logits = self.classifier(batch + self.sigma * torch.randn_like(batch))
        votes = F.one_hot(logits.argmax(1), logits.shape[1])
        return votes.view(len(x), self.copies, -1).float().mean(1)


def majority_vote(networks: Networks, sigma: float = 0.25) -> nn.Module:
    """Around a CNN trained on the same noise."""
    net = networks.trained(
        "noisy", small_cnn, lambda net, x, y, _: F.cross_entropy(net(x + sigma * torch.randn_like(x)), y)
    )
    return MajorityVote(net, sigma)
