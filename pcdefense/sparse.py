"""A one-layer convolutional predictive-coding net with a sparse prior."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from neurobust.data.images import as_float
from neurobust.errors import InputError
from neurobust.runtime.settings import at_least, recorded
from pcdefense.base import FittedPurifier

_PIXELS_AT_ONCE = 2**20


class SparseCoder(FittedPurifier):
    """Predicts every patch from a sparse code, and averages the predictions where they overlap.

    A patch p has the energy |p - D z|^2 / 2 + sum_{j > 0} (t |z_j| - c z_j^2 / 2), where each term of the prior stays
    level past its peak. The filters D are the eigenvectors of the patches' second moment. They are orthonormal, so the
    code settles in closed form: at D^T p, firm-thresholded.

    Args:
        in_channels: Channels of an image.
        patch_size: Side of a patch.
        threshold: Responses below this become 0, t. The first filter's, the patch's brightness, is never changed.
        concavity: Responses above t / c stay whole, which keeps edges. 0 shrinks them all by t, as the lasso does.
    """

    filters: Tensor

    @recorded
    def __init__(
        self, in_channels: int = 3, patch_size: int = 4, threshold: float = 0.04, concavity: float = 0.33
    ) -> None:
        super().__init__()
        at_least(1, in_channels=in_channels, patch_size=patch_size)
        at_least(0, threshold=threshold)
        if not 0 <= concavity < 1:
            raise InputError(f"concavity must be at least 0 and below 1, not {concavity}.")
        self.in_channels, self.patch_size = in_channels, patch_size
        self.threshold, self.concavity = threshold, concavity
        self.register_buffer("filters", torch.zeros(in_channels * patch_size**2, in_channels, patch_size, patch_size))

    @torch.no_grad()
    def fit(self, images: Tensor, labels: Tensor) -> None:
        """The labels are not used. It runs on the host: Apple's GPUs have neither float64 nor eigenvectors."""
        self.check(as_float(images[:1]), self.in_channels)
        moment = torch.zeros(len(self.filters), len(self.filters), dtype=torch.float64, device="cpu")
        for batch in images.split(max(_PIXELS_AT_ONCE // images[0].numel(), 1)):
            patches = F.unfold(as_float(batch.cpu()).double(), self.patch_size)
            moment += (patches @ patches.mT).sum(0)
        axes = torch.linalg.eigh(moment).eigenvectors.T.flip(0)
        self.filters.copy_(axes.reshape(self.filters.shape).to(self.filters.dtype))
        self.fitted.fill_(True)

    def purify(self, images: Tensor) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            # The whole responses would give back the image, so only the errors are decoded.
            removed = self._errors(self._responses(images))
            cover = F.conv_transpose2d(torch.ones_like(removed[:1, :1]), torch.ones_like(self.filters[:1, :1]))
            return (images - F.conv_transpose2d(removed, self.filters[1:]) / cover).clamp(0, 1)

    def energy(self, images: Tensor) -> Tensor:
        """The sum over patches, at their settled codes."""
        with torch.autocast(images.device.type, enabled=False):
            responses = self._responses(images)
        errors = self._errors(responses)
        sizes = (responses - errors).abs().clamp_max(self.threshold / self.concavity if self.concavity else math.inf)
        return (errors.square() / 2 + self.threshold * sizes - self.concavity * sizes.square() / 2).sum((1, 2, 3))

    def check(self, images: Tensor, *shape: int) -> None:
        super().check(images, *shape)
        if min(images.shape[2:]) < self.patch_size:
            raise InputError(f"patch_size is {self.patch_size}, but the images are only {tuple(images.shape[2:])}.")

    def _errors(self, responses: Tensor) -> Tensor:
        """What the settled code leaves unexplained of each response."""
        limit = ((self.threshold - self.concavity * responses.abs()) / (1 - self.concavity)).relu()
        return responses.clamp(-limit, limit)

    def _responses(self, images: Tensor) -> Tensor:
        self.check(images, self.in_channels)
        self.require_fitted()
        return F.conv2d(images.to(self.filters.dtype), self.filters[1:])
