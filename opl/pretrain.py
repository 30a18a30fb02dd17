"""The first stage of OPL: self-supervised pretraining."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from neurobust.data.augmentation import Augmentation, plain_view
from neurobust.errors import InputError
from neurobust.method import Method
from neurobust.settings import arguments_of, at_least, recorded, require
from opl.akorn import AKOrN
from opl.xphinet import XPhiNet

_VIEWS = Augmentation(min_crop_area=0.2, flip=True, jitter_probability=0.8, greyscale_probability=0.2)


class XPhiNetPretrain(Method):
    """Pretrains an AKOrN with X-PhiNet, without labels.

    Args:
        network: The backbone. The default is the paper's, with 128 channels.
        projection_dim: Width of the projector. The predictor and the decoder narrow to a quarter of it.
        mse_ratio: Weight of the squared error against the slow encoder.
        orientation_ratio: Weight of the negative cosine against the slow encoder.
        slow_momentum: Share of the slow encoder that each step keeps, beta.
        learning_rate: Adam's step size.
        weight_decay: L2 penalty on every weight.
        augmentation: Makes each of the two views.
    """

    gives_logits = False
    monitors = ("val/loss",)

    @recorded
    def __init__(
        self,
        network: AKOrN | None = None,
        projection_dim: int = 2048,
        mse_ratio: float = 0.5,
        orientation_ratio: float = 0.0,
        slow_momentum: float = 0.99,
        learning_rate: float = 1e-4,
        weight_decay: float = 1e-5,
        augmentation: Augmentation = _VIEWS,
    ) -> None:
        super().__init__()
        network = arguments_of(self)["network"] = AKOrN() if network is None else network
        require(AKOrN, network=network)
        require(Augmentation, augmentation=augmentation)
        at_least(4, projection_dim=projection_dim)
        at_least(0, mse_ratio=mse_ratio, orientation_ratio=orientation_ratio)
        at_least(0, learning_rate=learning_rate, weight_decay=weight_decay)
        if not 0 <= slow_momentum <= 1:
            raise InputError(f"slow_momentum must be from 0 to 1, not {slow_momentum}.")
        network.head.requires_grad_(False)  # no loss reaches it, and DDP would wait for its gradient
        self.xphinet = XPhiNet(network, projection_dim)
        self.mse_ratio, self.orientation_ratio, self.slow_momentum = mse_ratio, orientation_ratio, slow_momentum
        self.learning_rate, self.weight_decay, self.augmentation = learning_rate, weight_decay, augmentation

    def training_step(self, batch: Sequence[Tensor], index: int) -> Tensor:
        return self._loss("train", batch[0])

    def evaluate_batch(self, stage: str, images: Tensor, labels: Tensor) -> None:
        self._loss(stage, images)

    def _loss(self, stage: str, images: Tensor) -> Tensor:
        terms = self.xphinet(self.augmentation(images), self.augmentation(images), plain_view(images))
        loss = terms.cosine + self.mse_ratio * terms.squared_error + self.orientation_ratio * terms.orientation
        for name, values in {"loss": loss, **terms._asdict()}.items():
            self.log_mean(f"{stage}/{name}", values)
        return loss.mean()

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        super().optimizer_step(*args, **kwargs)
        self.xphinet.update_slow_encoder(self.slow_momentum)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        trained = [weight for weight in self.parameters() if weight.requires_grad]
        return torch.optim.Adam(trained, self.learning_rate, weight_decay=self.weight_decay)
