"""Many one-layer linear predictive-coding nets, of which the one with the lowest energy wins."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from neurobust.attacks import Choice
from neurobust.data.images import as_float
from neurobust.errors import InputError
from neurobust.runtime.settings import at_least, recorded
from pcdefense.base import FittedPurifier

_K_MEANS_ROUNDS = 10


class _Components(NamedTuple):
    """m_k (K, pixels), u_kj (K, J, pixels), s_kj (K, J), and <u_kj, m_k> (K, J)."""

    means: Tensor
    directions: Tensor
    variances: Tensor
    offsets: Tensor


def _gains(variances: Tensor, weight: float) -> Tensor:
    return variances / (variances + weight)


class Mixture(FittedPurifier):
    """Replaces an image by its prediction from the component that explains it best. Called, it classifies.

    Component k has a mean m_k, and directions u_kj with variances s_kj. Its latents settle in closed form:
    with g = s / (s + L), E_k = (|x - m_k|^2 - sum_j g_kj <u_kj, x - m_k>^2) / 2.

    Args:
        image_shape: Channels, height and width of an image.
        num_classes: Number of classes.
        components: Components of each class.
        latents: Directions of each component, J.
        prior_weight: How hard the latents are pulled to 0, L, while the components compete.
        release_weight: The same in the winner's prediction. More gives an output nearer its mean.
        rounds: Rounds of PCA and reassignment by energy, after k-means.
        temperature: Softens the class scores, t log sum_k exp(-E_k / t). It has no effect on the purified image.
    """

    classifies = True
    means: Tensor
    directions: Tensor
    variances: Tensor
    offsets: Tensor

    @recorded
    def __init__(
        self,
        image_shape: Sequence[int] = (1, 28, 28),
        num_classes: int = 10,
        components: int = 10,
        latents: int = 24,
        prior_weight: float = 0.5,
        release_weight: float = 1.5,
        rounds: int = 4,
        temperature: float = 0.4,
    ) -> None:
        super().__init__()
        at_least(1, components=components, latents=latents, rounds=rounds)
        at_least(1e-6, prior_weight=prior_weight, release_weight=release_weight, temperature=temperature)
        self.image_shape, self.num_classes, self.components = tuple(image_shape), num_classes, components
        self.latents, self.rounds, self.temperature = latents, rounds, temperature
        self.prior_weight, self.release_weight = prior_weight, release_weight
        for name, weight in self._blank(num_classes * components, torch.zeros(()))._asdict().items():
            self.register_buffer(name, weight)

    def energies(self, images: Tensor) -> Tensor:
        """E_k, (B, components of class 0, then of class 1, ...). Differentiable in the image."""
        return self._energies(self._flatten(images), self._weights)

    def energy(self, images: Tensor) -> Tensor:
        return self.energies(images).amin(1)

    def forward(self, images: Tensor) -> Tensor:
        by_class = self.energies(images).unflatten(1, (self.num_classes, -1))
        return self.temperature * (-by_class / self.temperature).logsumexp(2)

    def predict(self, images: Tensor, chosen: Tensor) -> Tensor:
        """m_k + sum_j g_kj u_kj <u_kj, x - m_k>, clipped, for each image's `chosen` k. L is `release_weight`."""
        with torch.autocast(images.device.type, enabled=False):
            means, directions = self.means.index_select(0, chosen), self.directions.index_select(0, chosen)
            latents = (self._flatten(images) - means)[:, None] @ directions.mT
            gains = _gains(self.variances[chosen, None], self.release_weight)
            pixels = means[:, None].baddbmm(latents * gains, directions)
        return pixels.clamp(0, 1).view(images.shape)

    def purify(self, images: Tensor) -> Tensor:
        """The winner's prediction. The gradient does not see the choice of the winner."""
        return self.predict(images, self.energies(images.detach()).argmin(1))

    def adaptive_objectives(self) -> dict[str, Callable[[Tensor], Tensor]]:
        """Lets the audit attack the per-class energies."""
        return {"the energies": self}

    def hard_choice(self) -> Choice:
        """Lets the audit search over the components."""
        return Choice(lambda images: -self.energies(images), self.predict)

    @torch.no_grad()
    def fit(self, images: Tensor, labels: Tensor) -> None:
        """Hard EM within each class. It runs on the host: Apple's GPUs have no kernel for QR."""
        counts = labels.bincount(minlength=self.num_classes)
        if len(counts) > self.num_classes or not counts.all():
            raise InputError(
                f"A Mixture needs training images of each of its {self.num_classes} classes, and of no other. "
                f"The counts by class are {counts.tolist()}."
            )
        self.check(as_float(images[:1]), *self.image_shape)
        images, labels = images.cpu(), labels.cpu()
        classes = (as_float(images[labels == k]).flatten(1).to(self.means.dtype) for k in range(self.num_classes))
        with torch.autocast("cpu", enabled=False):
            for weight, parts in zip(self._weights, zip(*map(self._fit_class, classes), strict=True), strict=True):
                weight.copy_(torch.cat(parts))
        self.fitted.fill_(True)

    def _fit_class(self, pixels: Tensor) -> _Components:
        """A component that is left with no image stays as it was."""
        found = self._blank(self.components, pixels)
        found.means.copy_(pixels[torch.randperm(len(pixels)).repeat(self.components)[: self.components]])
        for number in range(_K_MEANS_ROUNDS + self.rounds):
            with_latents = number > _K_MEANS_ROUNDS
            owners = (self._energies(pixels, found) if with_latents else torch.cdist(pixels, found.means)).argmin(1)
            for k in owners.unique().tolist():
                members = pixels[owners == k]
                found.means[k] = members.mean(0)
                if number >= _K_MEANS_ROUNDS:
                    rank = min(2 * self.latents + 4, *members.shape)
                    _, lengths, axes = torch.svd_lowrank(members - found.means[k], rank, niter=3)
                    found.variances[k] = 0
                    found.variances[k, :rank] = lengths[: self.latents].square() / len(members)
                    found.directions[k, :rank] = axes.T[: self.latents]
                    found.offsets[k] = found.directions[k] @ found.means[k]
        return found

    @property
    def _weights(self) -> _Components:
        return _Components(self.means, self.directions, self.variances, self.offsets)

    def _blank(self, count: int, like: Tensor) -> _Components:
        size, latents = math.prod(self.image_shape), self.latents
        return _Components(
            *(like.new_zeros(count, *shape) for shape in ([size], [latents, size], [latents], [latents]))
        )

    def _flatten(self, images: Tensor) -> Tensor:
        self.check(images, *self.image_shape)
        self.require_fitted()
        return images.flatten(1).to(self.means.dtype)

    def _energies(self, pixels: Tensor, of: _Components) -> Tensor:
        with torch.autocast(pixels.device.type, enabled=False):
            distances = pixels.square().sum(1, keepdim=True) + of.means.square().sum(1) - 2 * pixels @ of.means.T
            latents = torch.addmm(-of.offsets.flatten(), pixels, of.directions.flatten(0, 1).T)
            gains = _gains(of.variances, self.prior_weight)
            explained = (latents.square().unflatten(1, gains.shape) * gains).sum(2)
        return (distances - explained) / 2
