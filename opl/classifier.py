"""The second stage of OPL: supervised fine-tuning."""

from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from neurobust.attacks.adversary import Adversary
from neurobust.data.augmentation import Augmentation
from neurobust.errors import InputError
from neurobust.networks import ResNet
from neurobust.runtime.settings import arguments_of, class_path, recorded, require
from neurobust.storage import checkpoints
from neurobust.storage.state_dicts import StateDict
from neurobust.training.classifier import Classifier
from neurobust.training.optimizers import OptimizerName, Schedule
from opl import reference
from opl.akorn import AKOrN
from opl.pretrain import BYOLPretrain, SimSiamPretrain, XPhiNetPretrain
from opl.simsiam import Backbone

_FINE_TUNING = Augmentation(min_crop_area=0.2, flip=True, jitter_probability=1.0, augmix=True)
_BACKBONES = [f"{method.kept}.backbone." for method in (XPhiNetPretrain, SimSiamPretrain, BYOLPretrain)]
_FREE_SETTINGS = ("num_classes", "draws", "gradient_steps")  # they do not change what the backbone computes


class FineTuning(Classifier):
    """Trains a backbone on labels, from scratch or from pretraining.

    Args:
        network: The network. The default is the paper's: an AKOrN of 128 channels, or ResNet-50.
        pretrained: A pretraining checkpoint with the same network. It is read when a fresh fit starts.
        optimizer: Adam, SGD with momentum 0.9, or Muon, which leaves all but the convolutions to Adam.
        learning_rate: The optimiser's step size, at its peak.
        weight_decay: L2 penalty on every weight. Muon instead shrinks the convolutions by this times its step size.
        schedule: Keep the learning rate, or let it fall to zero along a cosine by the end of training.
        augmentation: Applied to each training batch.
        adversary: Trains on this attack's images in place of the augmented ones.
        ema_decay: Makes the network a moving average of the weights in training, in which each step keeps this share.
        use_ema: With ema_decay, classify with the average. False classifies with the weights of the latest step.
    """

    kind: ClassVar[type[Backbone]] = AKOrN
    network: Backbone

    @recorded
    def __init__(
        self,
        network: Backbone | None = None,
        pretrained: str | Path | None = None,
        optimizer: OptimizerName = "adam",
        learning_rate: float = 1e-4,
        weight_decay: float = 0.0,
        schedule: Schedule = "constant",
        augmentation: Augmentation = _FINE_TUNING,
        adversary: Adversary | None = None,
        ema_decay: float | None = None,
        use_ema: bool = True,
    ) -> None:
        network = arguments_of(self)["network"] = self.kind() if network is None else network
        require(self.kind, network=network)
        network.head.requires_grad_(True)  # pretraining the same object froze it
        super().__init__(
            network, optimizer, learning_rate, weight_decay, schedule, augmentation, adversary, ema_decay, use_ema
        )
        self._waiting_for = pretrained
        self.register_load_state_dict_post_hook(FineTuning._has_weights)

    def _has_weights(self, *_: Any) -> None:
        self._waiting_for = None

    def import_weights(self, saved: StateDict) -> None:
        if self._waiting_for is not None:
            raise InputError(f"Both {saved.name} and pretrained would set the starting weights. Give one of them.")
        super().import_weights(saved)

    def start_fresh(self) -> None:
        if self._waiting_for is None:
            return
        source = checkpoints.read(self._waiting_for)
        weights = self._backbone_in(source)
        self.set_weights(weights | self.network.head.state_dict(prefix="head."), source.path)
        self.sources["pretraining"] = source.recipe
        self._has_weights()

    def _backbone_in(self, source: checkpoints.Checkpoint) -> dict[str, Tensor]:
        weights = next(filter(None, map(source.weights_under, _BACKBONES)), None)
        if weights is None:
            raise InputError(
                "pretrained needs an XPhiNetPretrain, SimSiamPretrain or BYOLPretrain; "
                f"{source.path} holds {source.model['class_path']}."
            )
        ours, theirs = arguments_of(self.network), source.model["init_args"]["network"]
        if theirs["class_path"] not in map(class_path, type(self.network).__mro__):
            raise InputError(f"{source.path} pretrained {theirs['class_path']}, not {type(self.network).__name__}.")
        differences = [
            f"{name} = {value}, not {ours.get(name)}"
            for name, value in theirs["init_args"].items()
            if name not in _FREE_SETTINGS and ours.get(name) != value
        ]
        if differences:
            raise InputError(
                f"{source.path} was pretrained with {'; '.join(differences)}. Give --model.network the same settings."
            )
        return weights


class AKOrNClassifier(FineTuning):
    """Trains an AKOrN on labels. From X-PhiNet's slow encoder, this is OPL."""

    network: AKOrN

    def import_weights(self, saved: StateDict) -> None:
        """Also takes the key layout of the AKOrN and OPL authors' code. From a slow encoder, it takes no head."""
        if reference.holds(saved):
            new_head = self.network.head.state_dict(prefix="head.") if reference.is_encoder(saved) else {}
            saved = replace(saved, tensors=reference.renamed(saved) | new_head)
        super().import_weights(saved)


class ResNetClassifier(FineTuning):
    """Trains a ResNet as OPL trains an AKOrN: the paper's control."""

    kind = ResNet
    network: ResNet
