"""Supervised training of any image classifier."""

import copy
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePath
from typing import Any

from torch import Tensor, nn

from neurobust.attacks.adversary import Adversary
from neurobust.data import ImageData
from neurobust.errors import InputError
from neurobust.runtime.seeds import seeded
from neurobust.runtime.settings import extending, require
from neurobust.storage import checkpoints
from neurobust.storage.state_dicts import StateDict
from neurobust.training.averaging import ema_update
from neurobust.training.flops import passes
from neurobust.training.optimizers import GradientMethod


class Classifier(GradientMethod):
    """Trains a network with cross-entropy.

    Args:
        network: Maps NCHW images in [0, 1] to logits.
        adversary: Trains on this attack's images in place of the augmented ones.
        ema_decay: Keeps a moving average of the weights (EMA) with this decay, such as 0.999.
        use_ema: With ema_decay, classify with the average. False classifies with the weights of the latest step.

    Attributes:
        latest: With `ema_decay`, the copy of the network that the optimiser moves.
    """

    @extending(GradientMethod)
    def __init__(
        self,
        network: nn.Module,
        *,
        adversary: Adversary | None = None,
        ema_decay: float | None = None,
        use_ema: bool = True,
        **settings: Any,
    ) -> None:
        super().__init__(**settings)
        require(nn.Module, network=network)
        if adversary is not None:
            require(Adversary, adversary=adversary)
        if ema_decay is not None and not 0 <= ema_decay < 1:
            raise InputError(f"ema_decay must be at least 0 and below 1, not {ema_decay}.")
        self.network, self.adversary, self.ema_decay, self.use_ema = network, adversary, ema_decay, use_ema
        self.latest = None if ema_decay is None else copy.deepcopy(network)
        self._imported_average = False

    @property
    def learner(self) -> nn.Module:
        """The network that the optimiser moves."""
        return self.network if self.latest is None else self.latest

    @property
    def weights_in_use(self) -> str | None:
        if self.latest is None:
            return "EMA, from the file" if self._imported_average else None
        return f"EMA, decay {self.ema_decay:g}" if self.use_ema else "latest step, not the EMA"

    def forward(self, images: Tensor) -> Tensor:
        return (self.network if self.use_ema else self.learner)(images)

    def default_precision(self, accelerator: Any, attacked: bool = False) -> str:
        return super().default_precision(accelerator, self.adversary is not None)

    def training_flops(self, shape: Sequence[int]) -> int:
        _, attack, training = passes(self.network, shape)
        return training + (self.adversary.steps * attack if self.adversary else 0)

    def import_weights(self, saved: StateDict, fitting: bool = True) -> None:
        if self.latest is not None and not fitting:
            raise InputError("--weights gives one set of weights, so validate has no use for ema_decay.")
        self.set_weights(saved)
        self.sources["weights"] = PurePath(saved.name).name
        if not fitting:
            self._origin, self._imported_average = {"checkpoint": saved.name}, saved.averaged

    def start_from(self, checkpoint: str | Path) -> None:
        """Takes the weights of its network. For another number of classes, the last layer stays a new one."""
        self.inherit(stored := checkpoints.read(checkpoint))
        saved, own = StateDict(stored.weights, str(stored.path)).under("network."), self.network.state_dict()
        if not saved.tensors:
            raise InputError(f"{stored.path} holds no classifier. Give a pretrained backbone as --model.pretrained.")
        classes = (len(stored.class_names or ()),)
        for name in own.keys() & saved.tensors.keys():
            if saved.tensors[name].shape[:1] == classes != own[name].shape[:1]:
                saved.tensors[name], self.class_names = own[name], None
        self.set_weights(saved)

    def set_weights(self, saved: StateDict) -> None:
        """Loads a state dict into the network, and into its copy in training."""
        saved.load_into(self.network)
        saved.load_into(self.learner)

    def check_checkpoint(self, stored: checkpoints.Checkpoint, data: ImageData | None, fitting: bool) -> None:
        super().check_checkpoint(stored, data, fitting)
        if (decay := (stored.model["init_args"] or {}).get("ema_decay")) is None and self.latest is not None:
            raise InputError(f"{stored.path} was trained without ema_decay, so it holds no average of its weights.")
        if decay is not None and self.latest is None:
            raise InputError(f"{stored.path} was trained with ema_decay. To ignore the average, set use_ema to false.")

    def setup(self, stage: str) -> None:
        super().setup(stage)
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

    def on_validation_batch_end(self, outputs: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0) -> None:
        """In a fit with an EMA, logs the accuracy of the weights that `val/accuracy` is not about."""
        if self.latest is not None and self.trainer.state.fn == "fit":
            name, other = ("latest", self.latest) if self.use_ema else ("ema", self.network)
            with seeded(batch_idx, batch[0].device):  # so that training draws what it would without this
                self.log_mean(f"val/{name}_accuracy", other(batch[0]).argmax(1) == batch[1])

    def trained_weights(self) -> Iterable[Tensor]:
        return (self if self.latest is None else self.latest).parameters()

    def update_averages(self, earlier_steps: int) -> None:
        if self.ema_decay is not None:  # after n steps, step k weighs decay^(n - k), and the start nothing
            share = (1 - self.ema_decay) / (1 - self.ema_decay ** (earlier_steps + 1))
            ema_update(self.network, self.learner, share, buffers=True)
