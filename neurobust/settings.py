"""Records what an object was built with, so that a checkpoint or a report can say so."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from functools import wraps
from os import PathLike, fspath
from typing import Any, Concatenate, ParamSpec, TypeVar

from neurobust.errors import InputError

_P = ParamSpec("_P")
_T = TypeVar("_T")


def record(instance: object, arguments: Mapping[str, Any]) -> None:
    """Notes the constructor arguments of `instance`, unless a subclass has already done so."""
    vars(instance).setdefault("_init_args", dict(arguments))


def recorded(init: Callable[Concatenate[_T, _P], None]) -> Callable[Concatenate[_T, _P], None]:
    """Decorates an `__init__` so that its arguments, defaults included, are stored in checkpoints."""
    signature = inspect.signature(init)

    @wraps(init)
    def recording(self: _T, /, *args: _P.args, **kwargs: _P.kwargs) -> None:
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        named = dict(list(bound.arguments.items())[1:])
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                named.update(named.pop(name))
        record(self, named)
        init(self, *args, **kwargs)

    return recording


def arguments_of(instance: object) -> dict[str, Any]:
    """The recorded arguments. A change to the dict changes the record."""
    return vars(instance)["_init_args"]


def class_path(cls: type) -> str:
    """The dotted name under which `cls` is imported."""
    return f"{cls.__module__}.{cls.__qualname__}"


def describe(value: Any) -> Any:
    """Writes a value as plain data, in the form of a config file.

    An object becomes `class_path` and `init_args`; the latter is None if nothing recorded them.
    """
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, PathLike):
        return fspath(value)
    if isinstance(value, list | tuple):
        return [describe(item) for item in value]
    if isinstance(value, Mapping):
        return {key: describe(item) for key, item in value.items()}
    if hasattr(value, "tolist"):  # NumPy numbers, which the safe loader refuses
        return value.tolist()
    if dataclasses.is_dataclass(value):
        arguments: Any = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        arguments = getattr(value, "_init_args", None)
    return {"class_path": class_path(type(value)), "init_args": describe(arguments)}


def at_least(minimum: float, **settings: float) -> None:
    """Refuses any of the named settings that is below `minimum`, or NaN."""
    for name, value in settings.items():
        if not value >= minimum:
            raise InputError(f"{name} must be at least {minimum}, not {value}.")
