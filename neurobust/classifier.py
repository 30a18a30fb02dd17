"""Supervised training of any image classifier."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from neurobust.data.augmentation import Augmentation
from neurobust.errors import InputError
from neurobust.method import Method
from neurobust.settings import at_least, one_of, recorded, require

_NO_AUGMENTATION = Augmentation()


class Classifier(Method):
    """Trains a network with cross-entropy.

    Args:
        network: Maps NCHW images in [0, 1] to logits.
        optimizer: Adam, or SGD with momentum 0.9.
        learning_rate: The optimiser's step size, at its peak.
        weight_decay: L2 penalty on every weight.
        schedule: Keep the learning rate, or let it fall to zero along a cosine by the end of training.
        augmentation: Applied to each training batch.
    """

    @recorded
    def __init__(
        self,
        network: nn.Module,
        optimizer: Literal["adam", "sgd"] = "adam",
        learning_rate: float = 1e-3,
        weight_decay: float = 0.0,
        schedule: Literal["constant", "cosine"] = "constant",
        augmentation: Augmentation = _NO_AUGMENTATION,
    ) -> None:
        super().__init__()
        require(nn.Module, network=network)
        require(Augmentation, augmentation=augmentation)
        one_of(("adam", "sgd"), optimizer=optimizer)
        one_of(("constant", "cosine"), schedule=schedule)
        at_least(0, learning_rate=learning_rate, weight_decay=weight_decay)
        self.network, self.augmentation = network, augmentation
        self.optimizer_name, self.schedule = optimizer, schedule
        self.learning_rate, self.weight_decay = learning_rate, weight_decay

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images)

    def training_step(self, batch: Sequence[Tensor], index: int) -> Tensor:
        images, labels = batch
        return self.score("train", self(self.augmentation(images)), labels)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        weights, rate, decay = self.parameters(), self.learning_rate, self.weight_decay
        optimizer = (
            torch.optim.Adam(weights, rate, weight_decay=decay)
            if self.optimizer_name == "adam"
            else torch.optim.SGD(weights, rate, momentum=0.9, weight_decay=decay)
        )
        if self.schedule == "constant":
            return optimizer
        steps = self.trainer.estimated_stepping_batches
        if steps < 1:
            raise InputError("The cosine schedule needs an end: set max_epochs or max_steps.")
        cosine = LambdaLR(optimizer, lambda step: (1 + math.cos(math.pi * min(step / steps, 1))) / 2)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": cosine, "interval": "step"}}
