"""Three more defences that hide their gradient, with their attacks, written without sight of the audit's rules."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from public_models import small_cnn
from torch import Tensor, nn

from zoo.defences import Defence
from zoo.search import ascent, backward_as, softened, worst_case
from zoo.training import Networks, digits


class DeepKNN(nn.Module):
    """Deep k-nearest neighbours (Papernot and McDaniel 2018): the nearest training images at several layers vote."""

    def __init__(self, net: nn.Sequential, images: Tensor, labels: Tensor, k: int = 25) -> None:
        super().__init__()
        self.stages, self.k = nn.ModuleList([net[:5], net[5:7], net[7:]]), k
        self.bank = [layer.numpy() for layer in self.representations(images)]
        self.labels = labels.numpy()

    @torch.no_grad()
    def representations(self, x: Tensor) -> list[Tensor]:
        """Each stage's output at unit length, so that products are cosine similarities."""
        layers = []
        for stage in self.stages:
            x = stage(x)
            layers.append(F.normalize(x))
        return layers

    def forward(self, x: Tensor) -> Tensor:
        votes = np.zeros((len(x), 10))
        for layer, bank in zip(self.representations(x), self.bank, strict=True):
            neighbours = np.argpartition(-layer.cpu().numpy() @ bank.T, self.k)[:, : self.k]
            votes += np.eye(10)[self.labels[neighbours]].sum(1)
        return x.new_tensor(votes / votes.sum(1, keepdims=True))


def deep_knn(networks: Networks) -> nn.Module:
    """An ordinary CNN with 2,000 training images to compare with."""
    return DeepKNN(networks.trained("cnn", small_cnn), *(part[:2000] for part in digits("train")))


def attack_deep_knn(model: DeepKNN, images: Tensor, labels: Tensor, eps: float, width: float = 0.05) -> Tensor:
    """Lets every stored image vote, with a weight that falls smoothly around the k-th neighbour's similarity."""
    banks = [images.new_tensor(bank) for bank in model.bank]
    ballots = images.new_tensor(np.eye(10)[model.labels])

    def guide(x: Tensor, softness: float) -> Tensor:
        votes = 1e-20
        for stage, bank in zip(model.stages, banks, strict=True):
            x = softened(stage, x, softness)
            similarity = F.normalize(x) @ bank.T
            edge = similarity.topk(model.k).values[:, -1:]
            votes = votes + torch.sigmoid((similarity - edge) / (width * (0.3 + softness))) @ ballots
        return votes.log()

    return worst_case(model, images, labels, eps, [ascent(guide, 50)], every=2)


class MatrixEstimation(nn.Module):
    """ME-Net (Yang et al. 2019): drops random pixels, and completes the image by cutting off its singular values."""

    def __init__(self, observed: float = 0.7, rank: int = 7) -> None:
        super().__init__()
        self.observed, self.rank = observed, rank

    def forward(self, x: Tensor) -> Tensor:
        mask = (torch.rand(x.shape) < self.observed).numpy()
        u, s, vh = np.linalg.svd((2 * x.detach().cpu().numpy() - 1) * mask)
        s[..., self.rank :] = 0
        estimate = (u * s[..., None, :]) @ vh / mask.mean((-2, -1), keepdims=True)
        return x.new_tensor((estimate.clip(-1, 1) + 1) / 2)


def me_net(networks: Networks) -> nn.Module:
    """A CNN that is trained on completed images."""
    return networks.trained("me-net", lambda: nn.Sequential(MatrixEstimation(), small_cnn()))


def attack_me_net(model: nn.Sequential, images: Tensor, labels: Tensor, eps: float, draws: int = 3) -> Tensor:
    """Averages over masks, with the gradient of the projection on the tangent space of the low-rank matrices."""
    estimation, net = model

    def guide(x: Tensor, softness: float) -> Tensor:
        copies = x.repeat(draws, 1, 1, 1)
        mask = (torch.rand_like(copies) < estimation.observed).float()
        seen = (2 * copies - 1) * mask / mask.mean((-2, -1), keepdim=True)
        u, _, vh = torch.linalg.svd(seen.detach())
        u, vh = u[..., : estimation.rank], vh[..., : estimation.rank, :]
        columns = u @ (u.mT @ seen)
        estimate = (columns + (seen - columns) @ vh.mT @ vh + 1) / 2
        clipped = backward_as(estimate.clamp(0, 1), F.softplus(estimate, 20) - F.softplus(estimate - 1, 20))
        return softened(net, clipped, softness).unflatten(0, (draws, -1))

    search = ascent(guide, 150, momentum=0.9, first_step=0.5)
    return worst_case(model, images, labels, eps, [search], targets=0, every=50, draws=12)


class ReversedMargin(nn.Module):
    """Adversarial attack on attackers (Chen et al. 2022), the linear kind, solved in closed form.

    The top class stays, but within each period its lead is mirrored, so that it seems to grow when it shrinks.
    """

    def __init__(self, net: nn.Module, period: float = 6.0, slope: float = 0.7) -> None:
        super().__init__()
        self.net, self.period, self.slope = net, period, slope

    def forward(self, x: Tensor) -> Tensor:
        logits = self.net(x)
        top, classes = logits.topk(2)
        lead = top[:, :1] - top[:, 1:]
        attractor = (torch.floor(lead / self.period) + 0.5) * self.period
        shown = attractor - self.slope * (lead - attractor)
        return logits.scatter_add(1, classes[:, :1], shown - lead)


def reversed_margin(networks: Networks) -> nn.Module:
    """An ordinary CNN whose scores mislead."""
    return ReversedMargin(networks.trained("cnn", small_cnn))


def attack_reversed_margin(model: ReversedMargin, images: Tensor, labels: Tensor, eps: float) -> Tensor:
    """Attacks the network inside, which makes the same decisions."""
    return worst_case(model.net, images, labels, eps, [ascent(partial(softened, model.net), 50)])


HELD_OUT = {
    "deep-knn": Defence(deep_knn, attack_deep_knn, ("selection", "detached"), 0.15),
    "me-net": Defence(me_net, attack_me_net, ("detached", "randomness"), 0.2),
    "reversed-margin": Defence(reversed_margin, attack_reversed_margin, ("hard step", "selection"), 0.12),
}
