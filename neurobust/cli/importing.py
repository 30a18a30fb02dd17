"""`--weights`: a state dict that another program saved."""

from pathlib import PurePath
from typing import Any

from lightning.pytorch.utilities import rank_zero_only

from neurobust.errors import InputError
from neurobust.runtime.settings import arguments_of
from neurobust.storage.state_dicts import StateDict
from neurobust.training.classifier import Classifier
from neurobust.training.method import Method
from opl import reference


def model_for(weights: StateDict) -> dict[str, Any]:
    """As much of the model's config as the file reveals."""
    if not reference.holds(weights):
        return {"model": {"class_path": "neurobust.Classifier"}}
    settings = reference.architecture(reference.renamed(weights))
    if reference.is_encoder(weights):
        del settings["num_classes"]  # the data's, since its last layer never classified
    network = {"class_path": "opl.AKOrN", "init_args": settings}
    return {"model": {"class_path": "opl.AKOrNClassifier", "init_args": {"network": network}}}


def import_weights(model: Method, weights: StateDict, fitting: bool) -> None:
    """Loads the file, and says what it leaves open."""
    if not isinstance(model, Classifier):
        raise InputError(f"--weights is for the network of a classifier, not for a {type(model).__name__}.")
    if model.ema_decay is not None and not fitting:
        raise InputError("--weights gives one set of weights, so validate has no use for ema_decay.")
    model.import_weights(weights)
    model.sources["weights"] = PurePath(weights.name).name
    if reference.holds(weights):
        settings = arguments_of(model.network)
        _say(
            f"{weights.name} does not tell N and T. Using --model.network.oscillator_dim "
            f"{settings['oscillator_dim']} and --model.network.steps {settings['steps']}."
        )
    if reference.is_encoder(weights) and not fitting:
        _say(f"WARNING: {weights.name} is a pretrained encoder and has learned no classes. `fit --weights` tunes it.")


@rank_zero_only
def _say(text: str) -> None:
    print(text)
