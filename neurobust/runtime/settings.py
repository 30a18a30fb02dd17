"""Checks the arguments that an object is built with, and records them for checkpoints and reports."""

import dataclasses
import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from functools import wraps
from itertools import accumulate
from os import PathLike, fspath
from typing import Any, cast

from neurobust.errors import InputError

OWN_PACKAGES = ("neurobust", "opl", "pcdefense")


def record(instance: object, arguments: Mapping[str, Any]) -> None:
    """Notes the constructor arguments of `instance`, unless a subclass has already done so."""
    vars(instance).setdefault("_init_args", dict(arguments))


def recorded[Init: Callable[..., None]](init: Init) -> Init:
    """Decorates an `__init__` so that its arguments, defaults included, are stored in checkpoints."""
    signature = inspect.signature(init)

    @wraps(init)
    def recording(self: object, /, *args: Any, **kwargs: Any) -> None:
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        named = dict(list(bound.arguments.items())[1:])
        for name, parameter in signature.parameters.items():
            if parameter.kind is parameter.VAR_KEYWORD:
                named.update(named.pop(name))
        record(self, named)
        init(*bound.args, **bound.kwargs)

    return cast(Init, recording)


def extending[Init: Callable[..., None]](base: type, **defaults: Any) -> Callable[[Init], Init]:
    """As `recorded`, for an `__init__` that hands its `**settings` to `base`.

    They join its signature, and so `--help` and checkpoints, with `defaults` in place of the base's own.
    """

    def decorate(init: Init) -> Init:
        *own, _ = (signature := inspect.signature(init)).parameters.values()
        for name, each in inspect.signature(base).parameters.items():
            if name not in signature.parameters:
                own.append(each.replace(kind=each.KEYWORD_ONLY, default=defaults.get(name, each.default)))
        vars(init)["__signature__"] = signature.replace(parameters=own)
        return recorded(init)

    return decorate


def is_describable(cls: type) -> bool:
    """Whether instances know their own constructor arguments."""
    return dataclasses.is_dataclass(cls) or hasattr(inspect.getattr_static(cls, "__init__"), "__wrapped__")


def arguments_of(instance: object) -> dict[str, Any]:
    """The recorded arguments, if any. A change to the dict changes the record."""
    return vars(instance).get("_init_args", {})


def is_own(cls: type) -> bool:
    """Whether neurobust defines the class."""
    return cls.__module__.split(".")[0] in OWN_PACKAGES


def class_path(cls: type) -> str:
    """The dotted name under which `cls` is imported: for our own, from the outermost package that offers it."""
    packages = accumulate(cls.__module__.split("."), "{}.{}".format) if is_own(cls) else ()
    offering = (name for name in packages if getattr(sys.modules[name], cls.__name__, None) is cls)
    return f"{next(offering, cls.__module__)}.{cls.__qualname__}"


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


def without(settings: Any, *keys: str) -> Any:
    """A copy of nested dicts that lacks these keys at every depth."""
    if not isinstance(settings, dict):
        return settings
    return {key: without(value, *keys) for key, value in settings.items() if key not in keys}


def at_least(minimum: float, **settings: float | None) -> None:
    """Refuses any of the named settings that is below `minimum`, or NaN. None passes."""
    for name, value in settings.items():
        if value is not None and not value >= minimum:
            raise InputError(f"{name} must be at least {minimum}, not {value}.")


def one_of(choices: Collection[Any], **settings: Any) -> None:
    """Refuses any of the named settings that is not among `choices`."""
    for name, value in settings.items():
        if value not in choices:
            raise InputError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}.")


def chosen(instance: object, choices: Collection[str], **setting: str) -> str:
    """One setting of `instance` in any case, as `choices` spell it. It is recorded in that spelling."""
    ((name, given),) = setting.items()
    choice = next((each for each in choices if each.casefold() == str(given).casefold()), given)
    one_of(choices, **{name: choice})
    if name in arguments_of(instance):
        arguments_of(instance)[name] = choice
    return choice


def require(kind: type, **settings: object) -> None:
    """Refuses any of the named settings that is not a `kind`."""
    for name, value in settings.items():
        if not isinstance(value, kind):
            raise InputError(f"{name} must be of type {kind.__name__}, not {type(value).__name__}.")
