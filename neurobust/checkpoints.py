"""Stores what rebuilds a model beside its weights, and opens checkpoints without running code from them."""

import dataclasses
import inspect
import pkgutil
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from neurobust.errors import InputError
from neurobust.settings import class_path, describe, record

FORMAT_VERSION = 1
_KEY = "neurobust"
_OWN_PACKAGES = ("neurobust", "opl", "pcdefense")

Trusted = Collection[str | type]


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """An opened checkpoint. `model` and `data` are `class_path` and `init_args`, as in a config file."""

    path: Path
    model: dict[str, Any]
    data: dict[str, Any] | None
    run: dict[str, Any]
    weights: dict[str, torch.Tensor]

    def weights_under(self, prefix: str) -> dict[str, torch.Tensor]:
        """The state dict of one submodule."""
        return {key.removeprefix(prefix): value for key, value in self.weights.items() if key.startswith(prefix)}

    def require_trust(self, description: Any, trust: Trusted = ()) -> None:
        """Refuses a description that names anything but neurobust's own classes and the trusted ones."""
        allowed = {name if isinstance(name, str) else class_path(name) for name in trust}
        for name in _class_paths(description):
            if name not in allowed and not _is_own_class(name):
                raise InputError(
                    f"{self.path} names the class {name}, which is not part of neurobust. If you trust it, "
                    f"pass --trust {name} on the command line, or trust=[{name!r}] in Python."
                )

    def restore(self, trust: Trusted = (), **replacements: Any) -> nn.Module:
        """Rebuilds the model with its weights. `replacements` take the place of stored constructor arguments."""
        stored = {key: value for key, value in (self.model["init_args"] or {}).items() if key not in replacements}
        description = {**self.model, "init_args": stored}
        self.require_trust(description, trust)
        with torch.random.fork_rng(devices=[]):  # initial weights are thrown away, so leave the generator alone
            model = build(description, **replacements)
        load_weights(model, self.weights, self.path)
        return model


def stamp(checkpoint: dict[str, Any], model: nn.Module, data: object | None, run: Mapping[str, Any]) -> None:
    """Adds the format version and the settings to a checkpoint that Lightning is about to save."""
    checkpoint[_KEY] = describe({"format_version": FORMAT_VERSION, "model": model, "data": data, "run": run})


def read_tensors(path: str | Path) -> dict[str, Any]:
    """Reads a dict saved by `torch.save`, with the safe loader."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise InputError(f"There is no checkpoint file at {path}.")
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file fails in the zip reader, the unpickler or beyond
        raise InputError(
            f"{path} cannot be opened: it is truncated, is not a PyTorch file, or holds more than tensors and "
            f"plain data ({type(error).__name__})."
        ) from error
    if not isinstance(saved, dict):
        raise InputError(f"{path} holds a {type(saved).__name__}, not a checkpoint.")
    return saved


def read(path: str | Path) -> Checkpoint:
    """Opens a checkpoint that neurobust saved."""
    saved = read_tensors(path)
    if _KEY not in saved:
        raise InputError(
            f"{path} was not saved by neurobust. AKOrN.from_reference reads the weights of AKOrN's authors."
        )
    entry = saved[_KEY]
    if entry["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{path} has checkpoint format {entry['format_version']}, and this neurobust reads up to "
            f"{FORMAT_VERSION}. Upgrade neurobust."
        )
    return Checkpoint(Path(path).expanduser(), entry["model"], entry["data"], entry["run"], saved["state_dict"])


def load(path: str | Path, trust: Trusted = (), **replacements: Any) -> nn.Module:
    """Opens a checkpoint as a model in eval mode that maps NCHW images in [0, 1] to logits.

    Args:
        path: The checkpoint file.
        trust: Classes of your own, or their dotted names, that the checkpoint may instantiate.
        replacements: Constructor arguments to use instead of the stored ones, such as `network=MyNet()`.
    """
    model = read(path).restore(trust, **replacements)
    if not getattr(model, "gives_logits", True):
        raise InputError(
            f"{path} is a pretraining checkpoint and classifies nothing yet. Fine-tune it with --model.pretrained."
        )
    return model.eval()


def build(description: Any, **extra: Any) -> Any:
    """The inverse of `describe`. It imports what the description names, so check a file's with `require_trust`."""
    if isinstance(description, list):
        return [build(item) for item in description]
    if not isinstance(description, dict):
        return description
    if "class_path" not in description:
        return {key: build(item) for key, item in description.items()}
    if description["init_args"] is None:
        raise InputError(
            f"The checkpoint does not say how its {description['class_path']} was built. Give one, as in "
            "neurobust.load(path, network=MyNet()), or decorate its __init__ with @neurobust.recorded before training."
        )
    try:
        cls = pkgutil.resolve_name(description["class_path"])
    except (ImportError, AttributeError) as error:
        raise InputError(f"{description['class_path']} cannot be imported ({error}). Is it on PYTHONPATH?") from error
    arguments = {**build(description["init_args"]), **extra}
    instance = cls(**arguments)
    record(instance, arguments)
    return instance


def load_weights(module: nn.Module, weights: Mapping[str, torch.Tensor], source: str | Path) -> None:
    """Loads a state dict strictly, or names the first tensor that does not fit."""
    own = module.state_dict()
    for key in [*own, *weights]:
        here, there = (tuple(side[key].shape) if key in side else "absent" for side in (own, weights))
        if here != there:
            raise InputError(f"{source} does not fit this model: {key} is {there} in the file and {here} in the model.")
    module.load_state_dict(weights)


def _class_paths(description: Any) -> Iterator[str]:
    if isinstance(description, dict):
        if "class_path" in description:
            yield str(description["class_path"])
        description = list(description.values())
    if isinstance(description, list | tuple):
        for item in description:
            yield from _class_paths(item)


def _is_own_class(name: str) -> bool:
    """Our modules also hold the names they import, so the class itself must have been defined in one of them."""
    module = name.rpartition(".")[0]
    if module.split(".")[0] not in _OWN_PACKAGES or "__" in name:
        return False
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError):
        return False
    return inspect.isclass(found) and found.__module__ == module
