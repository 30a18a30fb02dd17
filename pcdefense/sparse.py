"""A one-layer convolutional predictive-coding net with a sparse prior."""

import torch
import torch.nn.functional as F
from torch import Tensor

from neurobust.errors import InputError
from neurobust.images import as_float
from neurobust.settings import at_least, recorded
from pcdefense.base import FittedPurifier

_PIXELS_AT_ONCE = 2**20


class SparseCoder(FittedPurifier):
    """Predicts every patch from a sparse code, and averages the predictions where they overlap.

    A patch p has the energy |p - D z|^2 / 2 + threshold sum_{j > 0} |z_j|. The filters D are the eigenvectors of the
    patches' second moment. They are orthonormal, so the code settles at D^T p, soft-thresholded.

    Args:
        in_channels: Channels of an image.
        patch_size: Side of a patch.
        threshold: What every response but the first, the patch's brightness, is shrunk by.
    """

    filters: Tensor

    @recorded
    def __init__(self, in_channels: int = 3, patch_size: int = 4, threshold: float = 0.02) -> None:
        super().__init__()
        at_least(1, in_channels=in_channels, patch_size=patch_size)
        at_least(0, threshold=threshold)
        self.in_channels, self.patch_size, self.threshold = in_channels, patch_size, threshold
        self.register_buffer("filters", torch.zeros(in_channels * patch_size**2, in_channels, patch_size, patch_size))

    @torch.no_grad()
    def fit(self, images: Tensor, labels: Tensor) -> None:
        """The labels are not used."""
        self.check(as_float(images[:1]), self.in_channels)
        moment = self.filters.new_zeros(len(self.filters), len(self.filters), dtype=torch.float64)
        for batch in images.split(max(_PIXELS_AT_ONCE // images[0].numel(), 1)):
            patches = F.unfold(as_float(batch).to(moment), self.patch_size)
            moment += (patches @ patches.mT).sum(0)
        self.filters.copy_(torch.linalg.eigh(moment).eigenvectors.T.flip(0).reshape(self.filters.shape))
        self.fitted.fill_(True)

    def purify(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            # The whole responses would give back the image, so only what the threshold takes off is decoded.
            removed = self._responses(images).clamp(-self.threshold, self.threshold)
            cover = F.conv_transpose2d(torch.ones_like(removed[:1, :1]), torch.ones_like(self.filters[:1, :1]))
            return (images - F.conv_transpose2d(removed, self.filters[1:]) / cover).clamp(0, 1)

    def energy(self, images: Tensor) -> Tensor:
        """The sum over patches, at their settled codes."""
        with torch.autocast(images.device.type, enabled=False):
            sizes = self._responses(images).abs()
        errors = sizes.clamp_max(self.threshold)
        return (errors.square() / 2 + self.threshold * (sizes - errors)).sum((1, 2, 3))

    def check(self, images: Tensor, *shape: int) -> None:
        super().check(images, *shape)
        if min(images.shape[2:]) < self.patch_size:
            raise InputError(f"patch_size is {self.patch_size}, but the images are only {tuple(images.shape[2:])}.")

    def _responses(self, images: Tensor) -> Tensor:
        self.check(images, self.in_channels)
        self.require_fitted()
        return F.conv2d(images.to(self.filters.dtype), self.filters[1:])
