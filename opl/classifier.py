"""The second stage of OPL: supervised fine-tuning."""

from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from lightning.pytorch.utilities import rank_zero_only

from neurobust.data.augmentation import Augmentation
from neurobust.errors import InputError
from neurobust.networks import ResNet
from neurobust.runtime.settings import arguments_of, class_path, extending, require
from neurobust.storage import checkpoints
from neurobust.storage.state_dicts import StateDict
from neurobust.training.classifier import Classifier
from opl import reference
from opl.akorn import AKOrN
from opl.pretrain import BYOLPretrain, SimSiamPretrain, XPhiNetPretrain
from opl.simsiam import Backbone

_FINE_TUNING = Augmentation(min_crop_area=0.2, flip=True, jitter_probability=1.0, augmix=True)
_BACKBONES = ["network.", *(f"{each.kept}.backbone." for each in (XPhiNetPretrain, SimSiamPretrain, BYOLPretrain))]
_FREE_SETTINGS = ("num_classes", "draws", "gradient_steps", "coupling_gain", "drive_gain")  # may differ in pretraining


class FineTuning(Classifier):
    """Trains a backbone on labels, from scratch or from pretraining.

    Args:
        network: The network. The default is the paper's: an AKOrN of 128 channels, or ResNet-50.
        pretrained: A checkpoint with the same network, from pretraining or a classifier. A fresh fit starts from all
            but its last layer.
    """

    kind: ClassVar[type[Backbone]] = AKOrN
    network: Backbone

    @extending(Classifier, learning_rate=1e-4, augmentation=_FINE_TUNING)
    def __init__(self, network: Backbone | None = None, pretrained: str | Path | None = None, **settings: Any) -> None:
        network = arguments_of(self)["network"] = self.kind() if network is None else network
        require(self.kind, network=network)
        network.head.requires_grad_(True)  # pretraining the same object froze it
        super().__init__(network, **settings)
        self._waiting_for = pretrained
        self.register_load_state_dict_post_hook(FineTuning._has_weights)

    def _has_weights(self, *_: Any) -> None:
        self._waiting_for = None

    def _with_own_head(self, saved: StateDict) -> StateDict:
        return replace(saved, tensors=saved.tensors | self.network.head.state_dict(prefix="head."))

    def set_weights(self, saved: StateDict) -> None:
        if self._waiting_for is not None:
            raise InputError(f"Both {saved.name} and pretrained would set the starting weights. Give one of them.")
        super().set_weights(saved)

    def start_fresh(self) -> None:
        if self._waiting_for is not None:
            source = checkpoints.read(self._waiting_for)
            super().set_weights(self._with_own_head(self._backbone_in(source)))
            self.sources["pretraining"], self._waiting_for = source.recipe, None

    def _backbone_in(self, source: checkpoints.Checkpoint) -> StateDict:
        parts = map(StateDict(source.weights, str(source.path)).under, _BACKBONES)
        if (backbone := next((part for part in parts if part.tensors), None)) is None:
            raise InputError(f"{source.path} holds a {source.model['class_path']}, with no backbone to start from.")
        ours, theirs = arguments_of(self.network), source.model["init_args"]["network"]
        if theirs["class_path"] not in map(class_path, type(self.network).__mro__):
            raise InputError(
                f"{source.path} pretrained {theirs['class_path']}, not {type(self.network).__name__}. "
                f"To go on training a classifier as it is, run: neurobust fit --weights {source.path}"
            )
        differences = "; ".join(
            f"{name} = {value}, not {ours.get(name)}"
            for name, value in theirs["init_args"].items()
            if name not in _FREE_SETTINGS and ours.get(name) != value
        )
        if differences:
            raise InputError(f"{source.path} was pretrained with {differences}. Give --model.network the same.")
        return backbone


class AKOrNClassifier(FineTuning):
    """Trains an AKOrN on labels. From X-PhiNet's slow encoder, this is OPL."""

    bfloat16_on_cpu = True

    @classmethod
    def config_for(cls, saved: StateDict) -> dict[str, Any] | None:
        if not reference.holds(saved):
            return None
        settings = reference.architecture(reference.translate(saved))
        if reference.is_encoder(saved):
            del settings["num_classes"]  # the data's, since its last layer never classified
        return {"network": {"class_path": class_path(AKOrN), "init_args": settings}}

    def import_weights(self, saved: StateDict, fitting: bool = True) -> None:
        """Also takes the key layout of the AKOrN and OPL authors' code. From a slow encoder, it takes no head."""
        encoder, say = reference.is_encoder(saved), rank_zero_only(print)
        if reference.holds(saved):
            saved, built = replace(saved, tensors=reference.translate(saved)), arguments_of(self.network)
            using = " and ".join(f"--model.network.{name} {built[name]}" for name in ("oscillator_dim", "steps"))
            say(f"{saved.name} does not tell N and T. Using {using}.")
        super().import_weights(self._with_own_head(saved) if encoder else saved, fitting)
        if encoder and not fitting:
            say(f"WARNING: {saved.name} is a pretrained encoder and has learned no classes. `fit --weights` tunes it.")


class ResNetClassifier(FineTuning):
    """Trains a ResNet as OPL trains an AKOrN: the paper's control."""

    kind = ResNet
