"""Supervised training of any image classifier."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from neurobust.attacks.adversary import Adversary
from neurobust.data import ImageData
from neurobust.data.augmentation import Augmentation
from neurobust.errors import InputError
from neurobust.runtime.settings import at_least, one_of, recorded, require
from neurobust.storage import checkpoints
from neurobust.storage.state_dicts import StateDict
from neurobust.training import averaging
from neurobust.training.method import Method
from neurobust.training.optimizers import OptimizerName, Schedule, named, scheduled

_NO_AUGMENTATION = Augmentation()


class Classifier(Method):
    """Trains a network with cross-entropy.

    Args:
        network: Maps NCHW images in [0, 1] to logits.
        optimizer: Adam, SGD with momentum 0.9, or Muon, which leaves all but the convolutions to Adam.
        learning_rate: The optimiser's step size, at its peak.
        weight_decay: L2 penalty on every weight. Muon instead shrinks the convolutions by this times its step size.
        schedule: Keep the learning rate, or let it fall to zero along a cosine by the end of training.
        augmentation: Applied to each training batch.
        adversary: Trains on this attack's images in place of the augmented ones.
        ema_decay: Makes the network a moving average of the weights in training, in which each step keeps this share.
        use_ema: With ema_decay, classify with the average. False classifies with the weights of the latest step.

    Attributes:
        latest: With `ema_decay`, the copy of the network that the optimiser moves.
        imported: The file that `import_weights` read.
    """

    @recorded
    def __init__(
        self,
        network: nn.Module,
        optimizer: OptimizerName = "adam",
        learning_rate: float = 1e-3,
        weight_decay: float = 0.0,
        schedule: Schedule = "constant",
        augmentation: Augmentation = _NO_AUGMENTATION,
        adversary: Adversary | None = None,
        ema_decay: float | None = None,
        use_ema: bool = True,
    ) -> None:
        super().__init__()
        require(nn.Module, network=network)
        require(Augmentation, augmentation=augmentation)
        if adversary is not None:
            require(Adversary, adversary=adversary)
        one_of(get_args(OptimizerName), optimizer=optimizer)
        one_of(get_args(Schedule), schedule=schedule)
        at_least(0, learning_rate=learning_rate, weight_decay=weight_decay)
        if ema_decay is not None and not 0 <= ema_decay < 1:
            raise InputError(f"ema_decay must be at least 0 and below 1, not {ema_decay}.")
        self.network, self.augmentation, self.adversary = network, augmentation, adversary
        self.optimizer_name, self.schedule = optimizer, schedule
        self.learning_rate, self.weight_decay = learning_rate, weight_decay
        self.ema_decay, self.use_ema = ema_decay, use_ema
        self.latest = None if ema_decay is None else copy.deepcopy(network)
        self.imported: str | None = None
        self._imported_average = False

    @property
    def learner(self) -> nn.Module:
        """The network that the optimiser moves."""
        return self.network if self.latest is None else self.latest

    @property
    def weights_in_use(self) -> str | None:
        """Which weights `forward` uses, if there was a choice. Reports state it."""
        if self.latest is None:
            return "EMA, from the file" if self._imported_average else None
        return f"EMA, decay {self.ema_decay:g}" if self.use_ema else "latest step, not the EMA"

    def forward(self, images: Tensor) -> Tensor:
        return (self.network if self.use_ema else self.learner)(images)

    def import_weights(self, saved: StateDict) -> None:
        """Gives the network the weights of a file that neurobust did not save."""
        self.set_weights(saved.fitted_to(self.network), saved.name)
        self.imported, self._imported_average = saved.name, saved.averaged

    def set_weights(self, weights: dict[str, Tensor], source: str | Path) -> None:
        """Loads a state dict into the network, and into its copy in training."""
        for network in (self.network, self.learner):
            checkpoints.load_weights(network, weights, source)

    def check_checkpoint(self, stored: checkpoints.Checkpoint, data: ImageData | None, fitting: bool) -> None:
        super().check_checkpoint(stored, data, fitting)
        if (decay := (stored.model["init_args"] or {}).get("ema_decay")) is None and self.latest is not None:
            raise InputError(f"{stored.path} was trained without ema_decay, so it holds no average of its weights.")
        if decay is not None and self.latest is None:
            raise InputError(f"{stored.path} was trained with ema_decay. To ignore the average, set use_ema to false.")

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit":
            self.imported, self._imported_average = None, False
        if stage == "fit" and self.latest is not None:
            if self.trainer.precision in ("16-true", "bf16-true"):
                raise InputError(f"The steps of an EMA vanish in {self.trainer.precision}. Use a mixed precision.")
            self.network.requires_grad_(False)  # or DDP would wait for its gradients

    def teardown(self, stage: str) -> None:
        for average, weight in zip(self.network.parameters(), self.learner.parameters(), strict=True):
            average.requires_grad_(weight.requires_grad)

    def training_step(self, batch: Sequence[Tensor], index: int) -> Tensor:
        images, labels = self.augmentation(batch[0]), batch[1]
        if self.adversary is not None:
            images = self.adversary(self.learner, images, labels)
        return self.score("train", self(images) if self.latest is None else self.latest(images), labels)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        step = self.global_step + 1
        super().optimizer_step(*args, **kwargs)
        if self.ema_decay is not None:
            share = averaging.newest_share(self.ema_decay, step)
            averaging.ema_update(self.network, self.learner, share, buffers=True)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        weights = self.parameters() if self.latest is None else self.latest.parameters()
        optimizer = named(self.optimizer_name, weights, self.learning_rate, self.weight_decay)
        return scheduled(optimizer, self.schedule, self.total_steps)
