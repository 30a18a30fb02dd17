"""Spells out a stock model's name under `model`, and a class of torchvision's under `data`."""

import inspect
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from neurobust.data import TorchDataset

_REPOSITORY = re.compile(r"[\w.-]+/[\w.-]+")
_OWN_ARGUMENTS = {*inspect.signature(TorchDataset).parameters, "help", "init_args", "class_path"}


def _is_stock(name: Any) -> bool:
    """A file in that place is a config, as ever."""
    if not isinstance(name, str) or name.startswith("{") or name.endswith((".yaml", ".yml", ".json")):
        return False
    return Path(name, "config.json").is_file() or (bool(_REPOSITORY.fullmatch(name)) and not Path(name).is_file())


def _is_torchvision(name: Any) -> bool:
    return isinstance(name, str) and name.startswith("torchvision.datasets.")


def config_in_full(config: dict[str, Any], own_weights: bool) -> dict[str, Any]:
    """With `own_weights`, a stock model's published ones are not fetched."""
    if _is_stock(name := config.get("model")):
        network = {
            "class_path": "neurobust.stock.Pretrained",
            "init_args": {"name": name, "pretrained": not own_weights},
        }
        config = config | {"model": {"class_path": "neurobust.Classifier", "init_args": {"network": network}}}
    data = config.get("data")
    if _is_torchvision(name := data.get("class_path") if isinstance(data, dict) else data):
        given = data.get("init_args") or {} if isinstance(data, dict) else {}
        own = {key: value for key, value in given.items() if key in _OWN_ARGUMENTS}
        own |= {"dataset": name, "arguments": {key: value for key, value in given.items() if key not in own}}
        config = config | {"data": {"class_path": "neurobust.data.TorchDataset", "init_args": own}}
    return config


def flags_in_full(flags: Sequence[str], own_weights: bool) -> list[str]:
    """After such a data set, an option of `--data` that is not ours goes to its class."""
    words, foreign = list[str](), False
    for before, word in zip(["", *flags], flags, strict=False):
        if before == "--model" and _is_stock(word):
            words += ["neurobust.Classifier", "--model.network", "neurobust.stock.Pretrained", "--model.network.name"]
            words += [word, "--model.network.pretrained", json.dumps(not own_weights)]
        elif before == "--data" and (foreign := _is_torchvision(word)):
            words += ["neurobust.data.TorchDataset", "--data.dataset", word]
        elif foreign and (option := re.match(r"--data\.(\w+)", word)) and option[1] not in _OWN_ARGUMENTS:
            words.append(word.replace("--data.", "--data.arguments.", 1))
        else:
            words.append(word)
    return words
