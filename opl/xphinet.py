"""X-PhiNet (Ishikawa et al., ICLR 2025): SimSiam, plus a decoder that predicts what a slow encoder sees."""

import copy

from torch import Tensor

from opl.simsiam import Backbone, Siamese, negative_cosine, squared_cosines, two_layers


class XPhiNet(Siamese):
    """The encoder f, predictor h, decoder g and slow encoder f_long."""

    def __init__(self, backbone: Backbone, width: int) -> None:
        super().__init__(backbone, width)
        self.decoder = two_layers(width, width // 4, width)
        self.slow_encoder = copy.deepcopy(self.encoder).requires_grad_(False)

    def forward(self, first: Tensor, second: Tensor, plain: Tensor, repulsion: bool = False) -> dict[str, Tensor]:
        """With z = f(view), p = h(z) and s = f_long(plain): -cos(p1, z2), mean (g(p1) - s)^2 and -cos(p1, s).

        `repulsion` adds a term that the paper lacks: the squared cosines between different images' z1.
        """
        slow = self.slow_encoder(plain)
        z1, z2 = self.encoder(first), self.encoder(second)
        p1, p2 = self.predictor(z1), self.predictor(z2)
        terms = {
            "cosine": negative_cosine((p1, p2), (z2, z1)),
            "squared_error": ((self.decoder(p1) - slow).square() + (self.decoder(p2) - slow).square()).mean(1) / 2,
            "orientation": negative_cosine((p1, p2), (slow, slow)),
        }
        if repulsion:
            terms["repulsion"] = (squared_cosines(z1) + squared_cosines(z2)) / 2
        return terms
