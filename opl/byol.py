"""BYOL (Grill et al., NeurIPS 2020): each view predicts what a slow encoder makes of the other."""

import copy

from torch import Tensor, nn

from opl.simsiam import Backbone, Encoder, negative_cosine, two_layers


class BYOL(nn.Module):
    """The online encoder f, the predictor q, and the target network as `slow_encoder`."""

    def __init__(self, backbone: Backbone, hidden: int, width: int) -> None:
        super().__init__()
        self.encoder = Encoder(backbone, two_layers(backbone.feature_dim, hidden, width))
        self.predictor = two_layers(width, hidden, width)
        self.slow_encoder = copy.deepcopy(self.encoder).requires_grad_(False)

    def forward(self, first: Tensor, second: Tensor) -> Tensor:
        """|unit(q(f(x1))) - unit(target(x2))|^2, plus the same with the views swapped, for each image."""
        targets = self.slow_encoder(second), self.slow_encoder(first)
        predictions = self.predictor(self.encoder(first)), self.predictor(self.encoder(second))
        return 4 + 4 * negative_cosine(predictions, targets)
