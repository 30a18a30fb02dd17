"""Defences that replace pixels or patches of an image, with the habits of their authors' code."""

from random import randint
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from public_models import ResNet20, small_cnn
from scipy.cluster.vq import kmeans2
from torch import Tensor, nn

from zoo.training import Networks, digits

YCBCR = np.array([[0.299, 0.587, 0.114], [-0.169, -0.331, 0.5], [0.5, -0.419, -0.081]])


class NearestCode(torch.autograd.Function):
    """Each vector's nearest row of the codebook. The gradient passes straight through."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, codebook: Tensor) -> Tensor:
        flat = inputs.view(-1, codebook.size(1))
        distances = torch.addmm(codebook.pow(2).sum(1), flat, codebook.t(), alpha=-2.0)
        _, indices = torch.min(distances, dim=1)
        return torch.index_select(codebook, 0, indices).view_as(inputs)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return grad_output.clone(), None


class PatchQuantiser(nn.Module):
    """Vector quantisation of patches (after Dong and Mao 2023), with one k-means codebook for all images."""

    def __init__(self, images: Tensor, side: int = 4, codes: int = 64) -> None:
        super().__init__()
        self.side = side
        centres, _ = kmeans2(self.split(images).view(-1, side**2).numpy(), codes, minit="++", seed=0)
        self.codebook = nn.Buffer(torch.from_numpy(centres).float())

    def split(self, x: Tensor) -> Tensor:
        """The patches, in the last dimension."""
        return F.pixel_unshuffle(x, self.side).permute(0, 2, 3, 1).contiguous()

    def join(self, patches: Tensor) -> Tensor:
        """The images that the patches make."""
        return F.pixel_shuffle(patches.permute(0, 3, 1, 2).contiguous(), self.side)

    def forward(self, x: Tensor) -> Tensor:
        return self.join(NearestCode.apply(self.split(x), self.codebook))


def vector_quantiser(networks: Networks) -> nn.Module:
    """The ordinary CNN behind the quantiser."""
    return nn.Sequential(PatchQuantiser(digits("train")[0][:200]), networks.trained("cnn", small_cnn))


def haar(side: int) -> np.ndarray:
    """One level of the Haar transform: the sums of neighbours, and then their differences."""
    return np.concatenate([np.kron(np.eye(side // 2), pair) for pair in ([1, 1], [1, -1])]) / np.sqrt(2)


class PixelDeflection(nn.Module):
    """Pixel deflection (Prakash et al. 2018): random pixels take a neighbour's colour, and BayesShrink denoises."""

    def __init__(self, classifier: nn.Module, side: int, colours: np.ndarray) -> None:
        super().__init__()
        self.classifier, self.colours = classifier, colours
        self.deflections, self.window, self.sigma = 20, 3, 0.02
        self.wavelets = [haar(side), haar(side // 2)]

    def deflect(self, img: np.ndarray) -> np.ndarray:
        """Overwrites pixels of one image, whose channels come first."""
        _, height, width = img.shape
        for _ in range(self.deflections):
            x, y = randint(0, height - 1), randint(0, width - 1)
            while True:
                a, b = randint(-self.window, self.window), randint(-self.window, self.window)
                if 0 <= x + a < height and 0 <= y + b < width:
                    break
            img[:, x, y] = img[:, x + a, y + b]
        return img

    def denoise(self, img: np.ndarray, level: int = 0) -> np.ndarray:
        """Shrinks each band of details, the more the less signal it has."""
        if level == len(self.wavelets):
            return img
        wavelet, half = self.wavelets[level], img.shape[-1] // 2
        bands = wavelet @ img @ wavelet.T
        bands[:, :half, :half] = self.denoise(bands[:, :half, :half], level + 1)
        for detail in (bands[:, :half, half:], bands[:, half:, :half], bands[:, half:, half:]):
            signal = np.maximum(np.mean(detail**2, (1, 2), keepdims=True) - self.sigma**2, 1e-12)
            detail[:] = np.sign(detail) * np.maximum(np.abs(detail) - self.sigma**2 / np.sqrt(signal), 0)
        return wavelet.T @ bands @ wavelet

    def forward(self, x: Tensor) -> Tensor:
        batch = x.data.cpu().numpy().copy()
        for i in range(len(batch)):
            img = self.denoise(np.tensordot(self.colours, self.deflect(batch[i]), 1))
            batch[i] = np.clip(np.tensordot(np.linalg.inv(self.colours), img, 1), 0, 1)
        return self.classifier(torch.from_numpy(batch).to(x.device))


def pixel_deflection(networks: Networks) -> nn.Module:
    """Around ResNet-20, or without published weights around the ordinary CNN."""
    if networks.models is None:
        return PixelDeflection(networks.trained("cnn", small_cnn), 28, np.eye(1))
    return PixelDeflection(ResNet20(networks.models / "resnet20-cifar10.pt"), 32, YCBCR)
