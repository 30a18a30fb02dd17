"""The first stage of OPL: self-supervised pretraining, by X-PhiNet or by one of its two rivals."""

from collections.abc import Sequence
from typing import Any, ClassVar, cast, get_args

from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor

from neurobust.data.augmentation import Augmentation, plain_view
from neurobust.errors import InputError
from neurobust.runtime.settings import arguments_of, at_least, one_of, recorded, require
from neurobust.training.averaging import ema_update
from neurobust.training.method import Method
from neurobust.training.optimizers import OptimizerName, Schedule, named, scheduled
from opl.akorn import AKOrN
from opl.byol import BYOL, rising_momentum
from opl.simsiam import Backbone, Encoder, SimSiam
from opl.xphinet import XPhiNet

_VIEWS = Augmentation(min_crop_area=0.2, flip=True, jitter_probability=0.8, greyscale_probability=0.2)


def _checked_momentum(momentum: float) -> float:
    if not 0 <= momentum <= 1:
        raise InputError(f"slow_momentum must be from 0 to 1, not {momentum}.")
    return momentum


class Pretraining(Method):
    """Trains a backbone on two random views of each image, without labels.

    Attributes:
        kept: The submodule whose backbone fine-tuning starts from.
        slow_views: How many views of each image the slow encoder sees.
    """

    gives_logits = False
    monitors = ("val/loss", "val/knn_accuracy")
    kept: ClassVar[str]
    slow_views: ClassVar[int]

    def __init__(
        self,
        learning_rate: float,
        weight_decay: float,
        augmentation: Augmentation,
        optimizer: OptimizerName,
        schedule: Schedule,
    ) -> None:
        super().__init__()
        require(Augmentation, augmentation=augmentation)
        one_of(get_args(OptimizerName), optimizer=optimizer)
        one_of(get_args(Schedule), schedule=schedule)
        at_least(0, learning_rate=learning_rate, weight_decay=weight_decay)
        self.learning_rate, self.weight_decay, self.augmentation = learning_rate, weight_decay, augmentation
        self.optimizer_name, self.schedule = optimizer, schedule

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

    def losses(self, images: Tensor) -> dict[str, Tensor]:
        """The `loss` of each image, and any terms of it that are worth a curve."""
        raise NotImplementedError

    def training_step(self, batch: Sequence[Tensor], index: int) -> Tensor:
        return self._logged_loss("train", batch[0])

    def evaluate_batch(self, stage: str, images: Tensor, labels: Tensor) -> None:
        self._logged_loss(stage, images)

    def _logged_loss(self, stage: str, images: Tensor) -> Tensor:
        terms = self.losses(images)
        for name, values in terms.items():
            self.log_mean(f"{stage}/{name}", values)
        return terms["loss"].mean()

    def configure_optimizers(self) -> OptimizerLRScheduler:
        trained = [weight for weight in self.parameters() if weight.requires_grad]
        optimizer = named(self.optimizer_name, trained, self.learning_rate, self.weight_decay)
        return scheduled(optimizer, self.schedule, self.total_steps)


class XPhiNetPretrain(Pretraining):
    """Pretrains a backbone with X-PhiNet, without labels.

    Args:
        network: The backbone. The default is the paper's AKOrN, with 128 channels.
        projection_dim: Width of the projector. The predictor and the decoder narrow to a quarter of it.
        mse_ratio: Weight of the squared error against the slow encoder.
        orientation_ratio: Weight of the negative cosine against the slow encoder.
        slow_momentum: Share of the slow encoder that each step keeps, beta.
        learning_rate: The optimiser's step size, at its peak.
        weight_decay: L2 penalty on every weight. Muon instead shrinks the convolutions by this times its step size.
        augmentation: Makes each of the two views.
        optimizer: Adam, SGD with momentum 0.9, or Muon, which leaves all but the convolutions to Adam.
        schedule: Keep the learning rate, or let it fall to zero along a cosine by the end of training.
    """

    kept, slow_views = "xphinet.slow_encoder", 1

    @recorded
    def __init__(
        self,
        network: Backbone | None = None,
        projection_dim: int = 2048,
        mse_ratio: float = 0.5,
        orientation_ratio: float = 0.0,
        slow_momentum: float = 0.99,
        learning_rate: float = 1e-4,
        weight_decay: float = 1e-5,
        augmentation: Augmentation = _VIEWS,
        optimizer: OptimizerName = "adam",
        schedule: Schedule = "constant",
    ) -> None:
        super().__init__(learning_rate, weight_decay, augmentation, optimizer, schedule)
        at_least(4, projection_dim=projection_dim)
        at_least(0, mse_ratio=mse_ratio, orientation_ratio=orientation_ratio)
        self.mse_ratio, self.orientation_ratio = mse_ratio, orientation_ratio
        self.slow_momentum = _checked_momentum(slow_momentum)
        self.xphinet = XPhiNet(self._backbone(network), projection_dim)

    def losses(self, images: Tensor) -> dict[str, Tensor]:
        terms = self.xphinet(self.augmentation(images), self.augmentation(images), plain_view(images))
        loss = terms.cosine + self.mse_ratio * terms.squared_error + self.orientation_ratio * terms.orientation
        return {"loss": loss, **terms._asdict()}

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        self.xphinet.update_slow_encoder(self.slow_momentum)


class SimSiamPretrain(Pretraining):
    """Pretrains a backbone with SimSiam: X-PhiNet without the decoder and the slow encoder.

    Args:
        network: The backbone. The default is the paper's AKOrN, with 128 channels.
        projection_dim: Width of the projector. The predictor narrows to a quarter of it.
        learning_rate: The optimiser's step size, at its peak.
        weight_decay: L2 penalty on every weight. Muon instead shrinks the convolutions by this times its step size.
        augmentation: Makes each of the two views.
        optimizer: Adam, SGD with momentum 0.9, or Muon, which leaves all but the convolutions to Adam.
        schedule: Keep the learning rate, or let it fall to zero along a cosine by the end of training.
    """

    kept, slow_views = "simsiam.encoder", 0

    @recorded
    def __init__(
        self,
        network: Backbone | None = None,
        projection_dim: int = 2048,
        learning_rate: float = 1e-4,
        weight_decay: float = 1e-5,
        augmentation: Augmentation = _VIEWS,
        optimizer: OptimizerName = "adam",
        schedule: Schedule = "constant",
    ) -> None:
        super().__init__(learning_rate, weight_decay, augmentation, optimizer, schedule)
        at_least(4, projection_dim=projection_dim)
        self.simsiam = SimSiam(self._backbone(network), projection_dim)

    def losses(self, images: Tensor) -> dict[str, Tensor]:
        return {"loss": self.simsiam(self.augmentation(images), self.augmentation(images))}


class BYOLPretrain(Pretraining):
    """Pretrains a backbone with BYOL. Fine-tuning starts from the online encoder.

    Args:
        network: The backbone. The default is the paper's AKOrN, with 128 channels.
        projection_dim: Width of the projector's and the predictor's outputs.
        hidden_dim: Width of their hidden layers.
        slow_momentum: Share of the target network that the first step keeps, tau. It rises to 1 along a cosine.
        learning_rate: The optimiser's step size, at its peak.
        weight_decay: L2 penalty on every weight. Muon instead shrinks the convolutions by this times its step size.
        augmentation: Makes each of the two views.
        optimizer: Adam, SGD with momentum 0.9, or Muon, which leaves all but the convolutions to Adam.
        schedule: Keep the learning rate, or let it fall to zero along a cosine by the end of training.
    """

    kept, slow_views = "byol.encoder", 2

    @recorded
    def __init__(
        self,
        network: Backbone | None = None,
        projection_dim: int = 256,
        hidden_dim: int = 4096,
        slow_momentum: float = 0.996,
        learning_rate: float = 1e-4,
        weight_decay: float = 1e-5,
        augmentation: Augmentation = _VIEWS,
        optimizer: OptimizerName = "adam",
        schedule: Schedule = "constant",
    ) -> None:
        super().__init__(learning_rate, weight_decay, augmentation, optimizer, schedule)
        at_least(2, projection_dim=projection_dim, hidden_dim=hidden_dim)
        self.slow_momentum = _checked_momentum(slow_momentum)
        self.byol = BYOL(self._backbone(network), hidden_dim, projection_dim)

    def losses(self, images: Tensor) -> dict[str, Tensor]:
        return {"loss": self.byol(self.augmentation(images), self.augmentation(images))}

    def configure_optimizers(self) -> OptimizerLRScheduler:
        self._steps = self.total_steps("BYOL's rising momentum")
        return super().configure_optimizers()

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        momentum = rising_momentum(self.slow_momentum, self.global_step / self._steps)
        super().optimizer_step(*args, **kwargs)
        ema_update(self.byol.slow_encoder, self.byol.encoder, 1 - momentum)
