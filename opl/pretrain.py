"""The first stage of OPL: self-supervised pretraining, by X-PhiNet or by one of its two rivals."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar, cast

from torch import Tensor

from neurobust.data.augmentation import Augmentation, plain_view
from neurobust.errors import InputError
from neurobust.runtime.settings import arguments_of, at_least, extending
from neurobust.training.averaging import ema_update
from neurobust.training.flops import passes, products
from neurobust.training.optimizers import GradientMethod
from opl.akorn import AKOrN
from opl.byol import BYOL
from opl.simsiam import Backbone, Encoder, SimSiam
from opl.xphinet import XPhiNet

_VIEWS = Augmentation(min_crop_area=0.2, flip=True, jitter_probability=0.8, greyscale_probability=0.2)
_at_the_papers_settings = extending(GradientMethod, learning_rate=1e-4, weight_decay=1e-5, augmentation=_VIEWS)


def _checked_momentum(momentum: float) -> float:
    if not 0 <= momentum <= 1:
        raise InputError(f"slow_momentum must be from 0 to 1, not {momentum}.")
    return momentum


class Pretraining(GradientMethod):
    """Trains a backbone on two random views of each image, without labels.

    Args:
        network: The backbone. The default is the paper's AKOrN, with 128 channels.
        projection_dim: Width of the projector. The predictor, and X-PhiNet's decoder, narrow to a quarter of it.

    Attributes:
        kept: The submodule whose backbone fine-tuning starts from.
        slow_views: How many views of each image the slow encoder sees.
    """

    gives_logits = False
    monitors = ("val/loss", "val/knn_accuracy")
    kept: ClassVar[str]
    slow_views: ClassVar[int]

    def _backbone(self, network: Backbone | None) -> Backbone:
        network = arguments_of(self)["network"] = AKOrN() if network is None else network
        if not isinstance(network, Backbone):
            raise InputError(f"network must be of type AKOrN or ResNet, not {type(network).__name__}.")
        network.head.requires_grad_(False)  # no loss reaches it, and DDP would wait for its gradient
        return network

    @property
    def kept_encoder(self) -> Encoder:
        return cast(Encoder, self.get_submodule(self.kept))

    def represent(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The pooled features that fine-tuning will start from, and their projections."""
        features = self.kept_encoder.backbone.features(images)
        return features, self.kept_encoder.projector(features)

    def training_flops(self, shape: Sequence[int]) -> int:
        encoder = self.kept_encoder
        forward, _, training = passes(encoder.backbone, shape)
        projector, unused = products(encoder.projector), products(encoder.backbone.head)
        heads = products(self) - (2 if self.slow_views else 1) * products(encoder) + projector
        return 2 * (training + 3 * (heads - unused)) + self.slow_views * (forward - unused + projector)

    def losses(self, images: Tensor) -> dict[str, Tensor]:
        """The `loss` of each image, and any terms of it that are worth a curve."""
        raise NotImplementedError

    def training_step(self, batch: Sequence[Tensor], index: int) -> Tensor:
        return self.evaluate_batch("train", batch[0])

    def evaluate_batch(self, stage: str, images: Tensor, labels: Tensor | None = None) -> Tensor:
        terms = self.losses(images)
        for name, values in terms.items():
            self.log_mean(f"{stage}/{name}", values)
        return terms["loss"].mean()


class XPhiNetPretrain(Pretraining):
    """Pretrains a backbone with X-PhiNet, without labels.

    Args:
        mse_ratio: Weight of the squared error against the slow encoder.
        orientation_ratio: Weight of the negative cosine against the slow encoder.
        slow_momentum: Share of the slow encoder that each step keeps, beta.
        repulsion_ratio: Weight of the squared cosines between different images' centred projections, which spread
            them over more axes. The paper has no such term.
    """

    kept, slow_views = "xphinet.slow_encoder", 1

    @_at_the_papers_settings
    def __init__(
        self,
        network: Backbone | None = None,
        projection_dim: int = 2048,
        mse_ratio: float = 0.5,
        orientation_ratio: float = 0.0,
        slow_momentum: float = 0.99,
        repulsion_ratio: float = 0.0,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        at_least(4, projection_dim=projection_dim)
        at_least(0, mse_ratio=mse_ratio, orientation_ratio=orientation_ratio, repulsion_ratio=repulsion_ratio)
        self.ratios = {
            "cosine": 1,
            "squared_error": mse_ratio,
            "orientation": orientation_ratio,
            "repulsion": repulsion_ratio,
        }
        self.slow_momentum = _checked_momentum(slow_momentum)
        self.xphinet = XPhiNet(self._backbone(network), projection_dim)

    def losses(self, images: Tensor) -> dict[str, Tensor]:
        views = self.augmentation(images), self.augmentation(images), plain_view(images)
        terms = self.xphinet(*views, repulsion=self.ratios["repulsion"] > 0)
        return {"loss": sum(self.ratios[name] * term for name, term in terms.items()), **terms}

    def update_averages(self, earlier_steps: int) -> None:
        ema_update(self.xphinet.slow_encoder, self.xphinet.encoder, 1 - self.slow_momentum)


class SimSiamPretrain(Pretraining):
    """Pretrains a backbone with SimSiam: X-PhiNet without the decoder and the slow encoder."""

    kept, slow_views = "simsiam.encoder", 0

    @_at_the_papers_settings
    def __init__(self, network: Backbone | None = None, projection_dim: int = 2048, **settings: Any) -> None:
        super().__init__(**settings)
        at_least(4, projection_dim=projection_dim)
        self.simsiam = SimSiam(self._backbone(network), projection_dim)

    def losses(self, images: Tensor) -> dict[str, Tensor]:
        return {"loss": self.simsiam(self.augmentation(images), self.augmentation(images))}


class BYOLPretrain(Pretraining):
    """Pretrains a backbone with BYOL. Fine-tuning starts from the online encoder.

    Args:
        projection_dim: Width of the projector's and the predictor's outputs.
        hidden_dim: Width of their hidden layers.
        slow_momentum: Share of the target network that the first step keeps, tau. It rises to 1 along a cosine.
    """

    kept, slow_views = "byol.encoder", 2

    @_at_the_papers_settings
    def __init__(
        self,
        network: Backbone | None = None,
        projection_dim: int = 256,
        hidden_dim: int = 4096,
        slow_momentum: float = 0.996,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        at_least(2, projection_dim=projection_dim, hidden_dim=hidden_dim)
        self.slow_momentum = _checked_momentum(slow_momentum)
        self.byol = BYOL(self._backbone(network), hidden_dim, projection_dim)

    def losses(self, images: Tensor) -> dict[str, Tensor]:
        return {"loss": self.byol(self.augmentation(images), self.augmentation(images))}

    def on_train_start(self) -> None:
        self._steps = self.total_steps("BYOL's rising momentum")

    def update_averages(self, earlier_steps: int) -> None:
        """tau = 1 - (1 - tau_base) (cos(pi k / K) + 1) / 2."""
        share = (1 - self.slow_momentum) * (math.cos(math.pi * min(earlier_steps / self._steps, 1)) + 1) / 2
        ema_update(self.byol.slow_encoder, self.byol.encoder, share)
