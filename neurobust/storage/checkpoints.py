"""Stores what rebuilds a model beside its weights, and opens checkpoints without running code from them."""

import dataclasses
import inspect
import pkgutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Protocol, get_args, runtime_checkable
from zipfile import is_zipfile

import torch
from torch import nn

from neurobust.assets import bundled
from neurobust.errors import InputError
from neurobust.runtime.settings import OWN_PACKAGES, class_path, is_describable, is_own, record, without
from neurobust.storage import old_torch
from neurobust.storage.migrations import with_public_names

FORMAT_VERSION = 2
COST = "training_cost"  # its key in checkpoints, recipes and reports
KEY = "neurobust"  # our entry in a checkpoint of Lightning's
_NOT_WHOLE = "{} is not a whole checkpoint: some of its entries are missing or damaged."

_trusted: ContextVar[frozenset[str]] = ContextVar("trusted", default=frozenset())


@runtime_checkable
class Heir(Protocol):
    """A model that keeps what its checkpoint knows about its weights, as every `Method` does."""

    def inherit(self, stored: "Checkpoint") -> None: ...


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """An opened checkpoint. `model` and `data` are `class_path` and `init_args`, as in a config file."""

    path: Path
    model: dict[str, Any]
    data: dict[str, Any] | None
    run: dict[str, Any]
    weights: dict[str, torch.Tensor]
    has_optimizer: bool

    @property
    def recipe(self) -> dict[str, Any]:
        """How the weights were trained and at what cost, apart from the seed and the paths of files."""
        run = {name: self.run.get(name) for name in ("trainer", "sources", COST)}
        # Format 1 has no checksum of the training images, so their path must stand for them.
        run["training_set"] = self.run.get("training_set", (self.run["data"] or {}).get("root"))
        return without({"model": self.model, "data": self.data, **run}, "pretrained", "root")

    @property
    def class_names(self) -> list[str] | None:
        """What the logits stand for, if the model was trained on one of neurobust's data modules."""
        return self.run["data"] and self.run["data"]["class_names"]

    def build(self, description: Any, argument: str | None = None, /, **extra: Any) -> Any:
        """The inverse of `describe`, for neurobust's own classes and the trusted ones.

        `argument` is the one of the outermost object that this description is a part of. `extra` arguments win.
        """
        if isinstance(description, list | tuple):
            return [self.build(item, argument) for item in description]
        if not isinstance(description, dict):
            return description
        if "class_path" not in description:
            return {key: self.build(item, argument or key) for key, item in description.items()}
        if not _is_object(description):
            raise InputError(_NOT_WHOLE.format(self.path))
        name, stored = description["class_path"], description["init_args"]
        if stored is None:
            instead = f"pass a new one, as in neurobust.load(path, {argument}=MyNet()), or " if argument else ""
            raise InputError(
                f"{self.path} does not say how its {name} was built. To load its weights, {instead}put "
                "@neurobust.recorded on its __init__ before training."
            )
        cls, stored = self._class(name), {key: item for key, item in stored.items() if key not in extra}
        arguments = self.build(stored, argument) | extra
        try:
            instance = cls(**arguments)
        except TypeError as error:  # such as a setting that a later release added
            raise InputError(f"The {cls.__name__} of {self.path} cannot be built: {error}") from error
        for key, parameter in inspect.signature(cls).parameters.items():
            # Where an object is due, the command's parser takes a text for the name of a class or of a config file.
            texts = [each for each in _items(stored.get(key)) if isinstance(each, str) and (is_own(cls) or "." in each)]
            if texts and not _takes_text(parameter.annotation):
                raise InputError(_NOT_WHOLE.format(self.path))
        record(instance, arguments)
        return instance

    def restore(self, **replacements: Any) -> nn.Module:
        """Rebuilds the model with its weights.

        `replacements` take the place of stored constructor arguments. One for NAME also leaves `stored_NAME` out.
        """
        description, stored = self.model, self.model["init_args"]
        if stored is not None:
            unused = {f"stored_{name}" for name, value in replacements.items() if value is not None}
            description = description | {"init_args": {name: stored[name] for name in stored if name not in unused}}
        with torch.random.fork_rng(devices=[]):  # the initial weights are thrown away, so leave the generator alone
            model = self.build(description, None, **replacements)
        if not isinstance(model, nn.Module):
            raise InputError(f"{self.path} holds a {type(model).__name__}, not a model.")
        load_weights(model, self.weights, self.path)
        if isinstance(model, Heir):
            model.inherit(self)
        return model

    def _class(self, name: str) -> type:
        trusted = name in _trusted.get()
        if trusted or name.split(".")[0] in OWN_PACKAGES:
            try:
                cls = pkgutil.resolve_name(name)
            except (ImportError, AttributeError, ValueError) as error:
                raise InputError(f"{self.path} needs {name}, which cannot be imported: {error}") from error
            # Our modules also hold names that they import, and classes that no checkpoint has a use for.
            if inspect.isclass(cls) and (trusted or (is_own(cls) and is_describable(cls))):
                return cls
        raise InputError(
            f"{self.path} names the class {name}, which is not one of neurobust's models. If you trust it, "
            f"add --trust {name} to the command, or trust=[{name!r}] to neurobust.load."
        )


@contextmanager
def trusting(classes: Iterable[str | type]) -> Iterator[None]:
    """Lets every checkpoint opened inside the block instantiate these classes too."""
    token = _trusted.set(_trusted.get() | {name if isinstance(name, str) else class_path(name) for name in classes})
    try:
        yield
    finally:
        _trusted.reset(token)


def locate(name: str | Path) -> Path:
    """The file of that name, or if there is none, the bundled checkpoint."""
    path, known = Path(name).expanduser(), bundled()
    if path.is_file():
        return path
    if str(name) in known:
        return known[str(name)]
    if inside := sorted(path.glob("*.ckpt")):
        raise InputError(f"{path} is a folder. Name a checkpoint in it: {', '.join(file.name for file in inside)}.")
    raise InputError(f"There is no checkpoint file at {path}. The bundled models are: {', '.join(known)}.")


def read_tensors(path: str | Path) -> dict[str, Any]:
    """Reads a dict saved by `torch.save`, with the safe loader."""
    path = locate(path)
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True) if is_zipfile(path) else old_torch.load(path)
    except Exception as error:  # a damaged file fails in the zip reader, the unpickler or beyond
        raise InputError(
            f"{path} cannot be opened: it is truncated, is not a PyTorch file, or holds more than tensors and "
            f"plain data ({type(error).__name__}). Of a whole module, save its state_dict()."
        ) from error
    if not isinstance(saved, dict):
        raise InputError(f"{path} holds a {type(saved).__name__}, not a checkpoint.")
    return saved


def read(path: str | Path, saved: Mapping[str, Any] | None = None) -> Checkpoint:
    """Opens a checkpoint that neurobust saved. `saved` is what the file holds, if that has been read already."""
    saved = read_tensors(path) if saved is None else saved
    if KEY not in saved:
        raise InputError(
            f"{path} was not saved by neurobust. Give a plain state dict to the command as --weights. In Python, "
            "AKOrN.from_reference reads those of AKOrN's authors."
        )
    match with_public_names(saved[KEY]), saved.get("state_dict"):
        case {"format_version": int(version)}, _ if version > FORMAT_VERSION:
            raise InputError(
                f"{path} has checkpoint format {version}, and this neurobust reads up to {FORMAT_VERSION}. "
                "Upgrade neurobust."
            )
        case {
            "format_version": int(),
            "model": model,
            "data": data,
            "run": {
                "trainer": dict(),
                "seed": int() | None,
                "data": None | {"class_names": list(), "root": str(), "sizes": _},
                "sources": dict(),
            } as run,
        }, dict(weights) if _is_object(model) and (data is None or _is_object(data)):
            return Checkpoint(Path(path).expanduser(), model, data, run, weights, bool(saved.get("optimizer_states")))
    raise InputError(_NOT_WHOLE.format(path))


def _is_object(description: Any) -> bool:
    """A bare string in its place would reach the command's parser, which imports what it names."""
    match description:
        case {"class_path": str(), "init_args": dict() | None}:
            return True
    return False


def _items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _takes_text(hint: Any) -> bool:
    texts = (str, Path, Any, inspect.Parameter.empty)
    return isinstance(hint, str) or hint in texts or any(map(_takes_text, get_args(hint)))


def load(path: str | Path, trust: Iterable[str | type] = (), **replacements: Any) -> nn.Module:
    """Opens a checkpoint as a model in eval mode that maps NCHW images in [0, 1] to logits.

    Args:
        path: The checkpoint file, or the name of a bundled model, such as `cnn-mnist`.
        trust: Classes of your own, or their dotted names, that the checkpoint may instantiate.
        replacements: Constructor arguments to use instead of the stored ones, such as `network=MyNet()`.
    """
    with trusting(trust):
        model = read(path).restore(**replacements)
    if not getattr(model, "gives_logits", True):
        raise InputError(
            f"{path} is a pretraining checkpoint and classifies nothing yet. "
            "Give it to a fine-tuning as `pretrained`, as in: fit -c opl/finetune-cifar10 --model.pretrained CKPT."
        )
    return model.eval()


def load_weights(module: nn.Module, weights: Mapping[str, torch.Tensor], source: str | Path) -> None:
    """Loads a state dict strictly, or names the first tensor that does not fit."""
    try:
        module.load_state_dict(weights)
    except RuntimeError as error:
        raise InputError(f"{source} does not fit this model: {str(error).splitlines()[1].strip()[:300]}") from error
