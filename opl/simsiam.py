"""SimSiam (Chen and He, CVPR 2021), and the parts that X-PhiNet and BYOL share with it."""

import torch.nn.functional as F
from torch import Tensor, nn

from neurobust.networks import ResNet
from opl.akorn import AKOrN

Backbone = AKOrN | ResNet


def _normalised(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs)]


def two_layers(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    """Linear, BatchNorm, ReLU, linear."""
    return nn.Sequential(*_normalised(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))


def negative_cosine(predictions: tuple[Tensor, Tensor], targets: tuple[Tensor, Tensor]) -> Tensor:
    """For each image, the mean of -cos(prediction, target) over both views. No gradient reaches the targets."""
    first, second = (F.cosine_similarity(p, z.detach()) for p, z in zip(predictions, targets, strict=True))
    return -(first + second) / 2


def squared_cosines(projections: Tensor) -> Tensor:
    """For each image, the mean of cos^2 between its projection and each other image's, about the batch's mean."""
    centred = projections - projections.mean(0)
    unit = F.normalize(centred, eps=1e-6)  # the default underflows in float16
    return (unit @ unit.T).fill_diagonal_(0).square().sum(1) / max(len(unit) - 1, 1)


class Encoder(nn.Module):
    """f: the backbone's pooled features through a projector."""

    def __init__(self, backbone: Backbone, projector: nn.Module) -> None:
        super().__init__()
        self.backbone, self.projector = backbone, projector

    def forward(self, images: Tensor) -> Tensor:
        return self.projector(self.backbone.features(images))


class Siamese(nn.Module):
    """The encoder f, with a three-layer projector, and the predictor h."""

    def __init__(self, backbone: Backbone, width: int) -> None:
        super().__init__()
        first = _normalised(backbone.feature_dim, width)
        projector = nn.Sequential(*first, nn.ReLU(), *_normalised(width, width), nn.ReLU(), *_normalised(width, width))
        self.encoder, self.predictor = Encoder(backbone, projector), two_layers(width, width // 4, width)


class SimSiam(Siamese):
    """Predicts each view's encoding from the other's."""

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """With z = f(view): -cos(h(z1), z2), symmetric in the views, for each image."""
        z1, z2 = self.encoder(first), self.encoder(second)
        return negative_cosine((self.predictor(z1), self.predictor(z2)), (z2, z1))
