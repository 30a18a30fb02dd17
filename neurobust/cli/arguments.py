"""Turns a command line into configs in order of precedence: the checkpoint, then each `-c`, then flags."""

import json
import os
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from functools import cached_property
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from neurobust.callbacks import KNNProbe, Robustness
from neurobust.cli.shorthand import config_in_full, flags_in_full
from neurobust.configs import presets
from neurobust.errors import InputError
from neurobust.runtime.settings import OWN_PACKAGES, class_path, describe, without
from neurobust.storage import checkpoints
from neurobust.storage.migrations import with_public_names
from neurobust.storage.state_dicts import StateDict
from neurobust.training.method import Method
from neurobust.training.resuming import TRAINER_SETTINGS, check_resumable

TRACKED = ("monitor", "trainer.limit_val_batches", "trainer.val_check_interval")
_CONFIG_FLAGS = ("-c", "--config")
_CLASS_KEYS = ("trust", "class_path", "model", "data", "network", "norm")
_GROUPS = ("model", "data", "trainer", "robustness", "knn")


class CommandLine:
    """The `configs` that `-c` named, read, and as `flags` every other word in its order."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self.command, self.fitting, words = arguments[0], arguments[0] != "validate", iter(arguments[1:])
        self.words = list(arguments)
        self.configs: list[dict[str, Any]] = []
        self.flags: list[str] = []
        for word in words:
            flag, equals, value = word.partition("=")
            if flag in _CONFIG_FLAGS:
                self.configs.append(_read_config(value if equals else next(words, "")))
            else:
                read_here = flag.lstrip("-").rpartition(".")[2] in (*_CLASS_KEYS, "ckpt_path", "weights")
                self.flags += [flag, value] if equals and read_here else [word]
        own_weights = self._path("weights") is not None
        self.configs = [config_in_full(config, own_weights) for config in self.configs]
        self.flags = flags_in_full(self.flags, own_weights)

    def named_classes(self) -> set[str]:
        """The classes that the user named, on the command line or in a config. These are trusted."""
        flags = [{flag.lstrip("-").rpartition(".")[2]: value} for flag, value in pairwise(self.flags)]
        return set(class_names_in([*self.configs, *flags]))

    @cached_property
    def checkpoint(self) -> checkpoints.Checkpoint | None:
        """The checkpoint that is resumed or attacked."""
        if (path := self._path("ckpt_path")) is None:
            given = None if self.fitting else self._given_weights
            return given if isinstance(given, checkpoints.Checkpoint) else None
        if "--weights" in self.flags and self._path("weights"):
            raise InputError("--ckpt_path and --weights both give the model its weights. Use one of them.")
        return checkpoints.read(path)

    @property
    def weights(self) -> StateDict | checkpoints.Checkpoint | None:
        """The file of `--weights`. A checkpoint wins over one that a config names, as when such a run is resumed."""
        return None if self.checkpoint else self._given_weights

    @cached_property
    def _given_weights(self) -> StateDict | checkpoints.Checkpoint | None:
        if (path := self._path("weights")) is None:
            return None
        saved = checkpoints.read_tensors(path)
        return checkpoints.read(path, saved) if checkpoints.KEY in saved else StateDict.read(saved, path)

    def _path(self, key: str) -> str | None:
        given = [config[key] for config in self.configs if key in config]
        given += [value for flag, value in pairwise(self.flags) if flag == f"--{key}"]
        return None if not given or given[-1] in (None, "null") else str(given[-1])

    def for_parser(self) -> list[str]:
        for package in OWN_PACKAGES:  # the parser takes the bare names of classes that have been imported
            import_module(package)
        stored, weights, configs = self.checkpoint, self.weights, self.configs
        if stored:
            configs = [_stored_config(stored, self.fitting), self._run_config(stored) if self.fitting else {}, *configs]
        elif isinstance(weights, StateDict):
            configs = [{"model": _model_for(weights)}, *configs]
        elif weights:
            configs = [without(_stored_config(weights, True), "pretrained", "num_classes", "precision"), *configs]
        # The parser reads these as YAML, which refuses JSON's escapes for characters such as emoji.
        texts = [json.dumps(config, default=str, ensure_ascii=False) for config in configs]
        words = [word for text in texts for word in ("--config", text)]
        return [*words, *self.flags, *(["--ckpt_path", str(stored.path)] if stored else [])]

    def _run_config(self, stored: checkpoints.Checkpoint) -> dict[str, Any]:
        """The seed, and how the run was watched. Format 1 does not hold the latter."""
        check_resumable(stored)
        config, tracking = {"seed_everything": int(stored.run["seed"] or 0)}, stored.run.get("tracking")
        flags = [flag.partition("=")[0] for flag in self.flags]
        if "--robustness.attacks" in flags or any("attacks" in each.get("robustness", ()) for each in self.configs):
            tracking = without(tracking, "attacks")  # they may need files or classes that are gone
        match stored.build(tracking):
            case {"robustness": Robustness(), "knn": KNNProbe()} as built:
                config |= {name: describe(built[name])["init_args"] for name in ("robustness", "knn")}
                config |= {name: describe(built.get(name)) for name in TRACKED}
        return config


class _Loader(yaml.SafeLoader):
    """Refuses a key that is given twice, of which PyYAML would silently keep the last."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        lines: dict[str, int] = {}
        for key, _ in node.value:
            if (name := str(key.value)) in lines:
                raise yaml.YAMLError(f"{name} is on line {lines[name]} and again on line {key.start_mark.line + 1}.")
            lines[name] = key.start_mark.line + 1
        return node


def _read_config(name: str) -> dict[str, Any]:
    known, path = presets(), Path(os.path.expanduser(name))  # noqa: PTH111  # Path's own raises on ~typo
    if not path.is_file():
        preset = name.lower().removesuffix(".yaml")
        if preset not in known:
            guess = "".join(f" Did you mean {close}?" for close in get_close_matches(preset, known, 1))
            raise InputError(f"{name!r} is neither a file nor a preset.{guess} The presets are: {', '.join(known)}.")
        path = known[preset]
    try:
        config = yaml.load(path.read_bytes(), _Loader)
    except (OSError, yaml.YAMLError) as error:
        raise InputError(f"{path} cannot be read as YAML: {error}") from error
    if not isinstance(config, dict):
        raise InputError(f"{path} must hold settings as `key: value`, under model, data, trainer and so on.")
    # A group whose lines are all commented out sets nothing.
    return with_public_names({key: value for key, value in config.items() if value is not None or key not in _GROUPS})


def _model_for(weights: StateDict) -> dict[str, Any]:
    """The method that knows the file's layout, with the settings that it reveals. Otherwise, a plain classifier."""
    methods = [Method]
    for method in methods:
        if (settings := method.config_for(weights)) is not None:
            return {"class_path": class_path(method), "init_args": settings}
        methods += method.__subclasses__()
    return {"class_path": "neurobust.Classifier"}


def _stored_config(stored: checkpoints.Checkpoint, fitting: bool) -> dict[str, Any]:
    """The checkpoint's settings. They are rebuilt first, so the parser sees only classes that passed its checks."""
    config = {"model": describe(stored.restore())}
    if stored.data is not None:
        config["data"] = describe(stored.build(stored.data))
    if fitting:
        config["trainer"] = {name: stored.run["trainer"][name] for name in TRAINER_SETTINGS}
    return config


def class_names_in(value: Any, key: Any = None) -> Iterator[str]:
    """The classes that a config names, at any depth."""
    if isinstance(value, str) and key in _CLASS_KEYS:
        yield value
    elif isinstance(value, dict | list):
        for inner, item in value.items() if isinstance(value, dict) else ((key, item) for item in value):
            yield from class_names_in(item, inner)
