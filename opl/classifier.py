"""The second stage of OPL: supervised fine-tuning."""

from pathlib import Path
from typing import Any, Literal

from neurobust import checkpoints
from neurobust.classifier import Classifier
from neurobust.data.augmentation import Augmentation
from neurobust.errors import InputError
from neurobust.settings import arguments_of, recorded, require
from opl.akorn import AKOrN

_FINE_TUNING = Augmentation(min_crop_area=0.2, flip=True, jitter_probability=1.0, augmix=True)
_SLOW_BACKBONE = "xphinet.slow_encoder.backbone."
_FREE_SETTINGS = ("num_classes", "draws")  # they do not touch the backbone


class AKOrNClassifier(Classifier):
    """Trains an AKOrN on labels, from scratch or from X-PhiNet's slow encoder.

    Args:
        network: The AKOrN. The default is the paper's, with 128 channels.
        pretrained: A checkpoint of XPhiNetPretrain with the same network. It is read when a fresh fit starts.
        optimizer: Adam, or SGD with momentum 0.9.
        learning_rate: The optimiser's step size, at its peak.
        weight_decay: L2 penalty on every weight.
        schedule: Keep the learning rate, or let it fall to zero along a cosine by the end of training.
        augmentation: Applied to each training batch.
    """

    network: AKOrN

    @recorded
    def __init__(
        self,
        network: AKOrN | None = None,
        pretrained: str | Path | None = None,
        optimizer: Literal["adam", "sgd"] = "adam",
        learning_rate: float = 1e-4,
        weight_decay: float = 0.0,
        schedule: Literal["constant", "cosine"] = "constant",
        augmentation: Augmentation = _FINE_TUNING,
    ) -> None:
        network = arguments_of(self)["network"] = AKOrN() if network is None else network
        require(AKOrN, network=network)
        super().__init__(network, optimizer, learning_rate, weight_decay, schedule, augmentation)
        network.head.requires_grad_(True)  # pretraining the same object froze it
        self._waiting_for = pretrained
        self.register_load_state_dict_post_hook(AKOrNClassifier._has_weights)

    def _has_weights(self, *_: Any) -> None:
        self._waiting_for = None

    def start_fresh(self) -> None:
        if self._waiting_for is None:
            return
        source = checkpoints.read(self._waiting_for)
        weights = source.weights_under(_SLOW_BACKBONE)
        if not weights:
            raise InputError(f"pretrained needs an XPhiNetPretrain; {source.path} holds {source.model['class_path']}.")
        ours, theirs = arguments_of(self.network), source.model["init_args"]["network"]["init_args"]
        differences = [
            f"{name} = {value}, not {ours.get(name)}"
            for name, value in theirs.items()
            if name not in _FREE_SETTINGS and ours.get(name) != value
        ]
        if differences:
            raise InputError(
                f"{source.path} was pretrained with {'; '.join(differences)}. Give --model.network the same settings."
            )
        checkpoints.load_weights(self.network, weights | self.network.head.state_dict(prefix="head."), source.path)
        self.sources["pretraining"] = source.recipe
        self._has_weights()
