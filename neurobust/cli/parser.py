"""LightningCLI's parser, with errors that fit on a line."""

import inspect
import re
from typing import Any, NoReturn, get_args

from lightning.pytorch import Trainer
from lightning.pytorch.cli import LightningArgumentParser

from neurobust.errors import InputError

_HINT = "See --help, --model.help CLASS or --data.help CLASS for the options."
NOISE = ("Does not validate against", "Subtypes:", "Errors:", "Expected a <class 'NoneType'>", "Given value", _HINT)
_OTHER_CLASS = re.compile(r" ?Import path \S+ does not correspond to a subclass of \w+\.?")
_NOT_A_FILE = re.compile(r" *Expected a path but \S+ either not accessible or invalid(?= \S)")
_NO_METHOD = "model: Option 'network' is not accepted"
_IF_MISSING = {
    "network": "Name its class, as in --model.network my_nets.Net",
    "model": "Start from a preset, such as -c baseline/cnn-mnist, from --ckpt_path, "
    "or from a stock model, as in --model timm/resnet18.a1_in1k",
    "data": "Name the data, as in --data CIFAR10",
    "source": "Give the other model's checkpoint, as in --robustness.attacks.transfer.source best.ckpt",
}


def _keep_whole_numbers() -> None:
    """The Trainer takes 1 for one batch and 1.0 for all of them, and the parser takes a union's first type that fits.

    `typing` caches unions regardless of order, so an earlier import can turn the Trainer's into `float | int`.
    """
    annotations = inspect.unwrap(Trainer.__init__).__annotations__
    for name, kind in annotations.items():
        if {int, float} <= set(get_args(kind)):
            annotations[name] = int | kind


class Parser(LightningArgumentParser):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        _keep_whole_numbers()
        # An abbreviation would turn some misspelt options into other ones.
        super().__init__(*args, allow_abbrev=False, **kwargs)

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        """jsonargparse lists every type it tried, at every level. Only the keys and the causes are kept."""
        lines = (line.strip(" -") for line in message.replace('Parser key "config":', "").splitlines())
        text = " ".join(line for line in lines if not line.startswith(NOISE))
        text = re.sub(r'Parser key "([^"]*)":', r"\1:", _NOT_A_FILE.sub("", text)).strip()
        if text.rstrip(".") == _NO_METHOD:
            text += " Give its weights with --weights, or name a method before it, as in --model Classifier."
        if not (rest := _OTHER_CLASS.sub("", text).strip()).endswith(":"):
            text = rest
        missing = text.partition("required")[2]
        advice = next((advice for key, advice in _IF_MISSING.items() if key in missing), "")
        if not any(each in text for each in _IF_MISSING.values()):  # an inner parser may have given it
            text = f"{text.rstrip('.')}. {advice}".strip()
        raise InputError(f"{text.rstrip('.')}.\n{_HINT}") from ex
