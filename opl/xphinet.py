"""X-PhiNet (Ishikawa et al., ICLR 2025): SimSiam, plus a decoder that predicts what a slow encoder sees."""

import copy
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opl.akorn import AKOrN


def _normalised(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs)]


def _bottleneck(width: int) -> nn.Sequential:
    return nn.Sequential(*_normalised(width, width // 4), nn.ReLU(), nn.Linear(width // 4, width))


def _negative_cosine(prediction: Tensor, target: Tensor) -> Tensor:
    return -F.cosine_similarity(prediction, target.detach())


class Encoder(nn.Module):
    """f: the backbone's pooled features through a three-layer projector."""

    def __init__(self, backbone: AKOrN, width: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.projector = nn.Sequential(
            *_normalised(backbone.feature_dim, width),
            nn.ReLU(),
            *_normalised(width, width),
            nn.ReLU(),
            *_normalised(width, width),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.projector(self.backbone.features(images))


class Losses(NamedTuple):
    """The three terms for each image, each symmetric in the two views."""

    cosine: Tensor
    squared_error: Tensor
    orientation: Tensor


class XPhiNet(nn.Module):
    """The encoder f, predictor h, decoder g and slow encoder f_long."""

    def __init__(self, backbone: AKOrN, width: int) -> None:
        super().__init__()
        self.encoder = Encoder(backbone, width)
        self.predictor, self.decoder = _bottleneck(width), _bottleneck(width)
        self.slow_encoder = copy.deepcopy(self.encoder).requires_grad_(False)

    def forward(self, first: Tensor, second: Tensor, plain: Tensor) -> Losses:
        """With z = f(view), p = h(z) and s = f_long(plain): -cos(p1, z2), mean (g(p1) - s)^2 and -cos(p1, s)."""
        slow = self.slow_encoder(plain)
        z1, z2 = self.encoder(first), self.encoder(second)
        p1, p2 = self.predictor(z1), self.predictor(z2)
        return Losses(
            cosine=(_negative_cosine(p1, z2) + _negative_cosine(p2, z1)) / 2,
            squared_error=((self.decoder(p1) - slow).square() + (self.decoder(p2) - slow).square()).mean(1) / 2,
            orientation=(_negative_cosine(p1, slow) + _negative_cosine(p2, slow)) / 2,
        )

    @torch.no_grad()
    def update_slow_encoder(self, momentum: float) -> None:
        """slow <- momentum slow + (1 - momentum) fast. BatchNorm statistics stay the slow encoder's own."""
        torch._foreach_lerp_(list(self.slow_encoder.parameters()), list(self.encoder.parameters()), 1 - momentum)
