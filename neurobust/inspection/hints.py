"""Gathers what a model's modules say about how to attack them.

A module may have any of three methods: `adaptive_objectives`, `hard_choice` and `other_gradients`. One rule makes
each hint a function of the whole model's input: the model runs as usual, with the hint standing in for its module.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from neurobust.errors import InputError
from neurobust.inspection.state import Override
from neurobust.runtime.devices import uncompiled

Scores = Callable[[Tensor], Tensor]


class Choice(NamedTuple):
    """The two differentiable halves of a hard choice.

    Attributes:
        scores: From images to one score for each branch. The highest is chosen.
        logits: From images, and a branch for each, to what the module would give had it chosen so.
    """

    scores: Scores
    logits: Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Hints:
    """Functions of the whole model's input.

    Attributes:
        objectives: Other class scores, by name, those of inner modules first.
        gradients: The model's own logits with another gradient, by name.
        choices: Hard choices, by the name of their module, the outermost first.
    """

    objectives: dict[str, Scores] = field(default_factory=dict)
    gradients: dict[str, Scores] = field(default_factory=dict)
    choices: dict[str, Choice] = field(default_factory=dict)


class _Call(NamedTuple):
    """How the model uses a module: the method that it calls, and that call's input and output on a sample."""

    module: nn.Module
    method: str
    input: Tensor
    output: Any


class _Scored(BaseException):
    """Ends a forward pass with scores. No `except Exception` in the model can catch it."""


def gather(model: nn.Module, function: Scores, sample: Tensor, logits: Tensor) -> Hints:
    """The hints of every module that takes part when `function`, which calls the model, gives these logits."""
    modules = dict(model.named_modules())
    hinting = {path: module for path, module in modules.items() if _objectives(module) or _choice(module)}
    calls = _calls(function, sample, {path: module for path, module in hinting.items() if path})
    calls[""] = _Call(model, "forward", sample, logits)
    objectives: dict[str, list[tuple[str, Scores]]] = {}
    choices, names = {}, set[str]()
    for path, module in hinting.items():
        if path not in calls:  # such as the weights in training beside their average
            continue
        lift = partial(_lifted, function, calls[path], path, logits)
        for name, hint in _objectives(module).items():
            names.add(name := f"{name}, of {path}" if name in names else name)
            if objective := lift(hint):
                objectives.setdefault(path, []).append((name, objective))
        if (choice := _choice(module)) and (given := lift(choice.logits, torch.zeros_like(logits[:, 0]).long())):
            choices[path] = Choice(partial(_instead, function, calls[path], choice.scores, True), given)
    parts = [module for module in modules.values() if hasattr(module, "other_gradients")]
    gradients: dict[str, Scores] = {
        name: partial(_inside, function, parts, name) for part in parts for name in _gradients(part)
    }
    return Hints(dict(pair for pairs in reversed(objectives.values()) for pair in pairs), gradients, choices)


def _objectives(module: Any) -> dict[str, Scores]:
    return module.adaptive_objectives() if hasattr(module, "adaptive_objectives") else {}


def _choice(module: Any) -> Choice | None:
    return module.hard_choice() if hasattr(module, "hard_choice") else None


def _gradients(module: Any) -> dict[str, Any]:
    return module.other_gradients()


def _inside(function: Scores, parts: list[nn.Module], name: str, images: Tensor) -> Tensor:
    with ExitStack() as contexts:
        for offered in map(_gradients, parts):
            if name in offered:
                contexts.enter_context(offered[name])
        return function(images)


@contextmanager
def _overridden(module: nn.Module, method: str, replacement: Callable[..., Any]) -> Iterator[None]:
    earlier = vars(module).get(method)
    vars(module)[method] = Override(replacement)
    try:
        with uncompiled():
            yield
    finally:
        vars(module).pop(method)
        vars(module).update({} if earlier is None else {method: earlier})


def _calls(function: Scores, sample: Tensor, modules: dict[str, nn.Module]) -> dict[str, _Call]:
    """Watches one pass. A module's call is that of `forward`, or else the last to return, such as `purify`."""
    calls: dict[str, _Call] = {}

    def watched(path: str, name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        first = next(iter([*args, *kwargs.values()]), None)
        seen = first.clone() if isinstance(first, Tensor) else None
        output = method(*args, **kwargs)
        if seen is not None and output is not None and (path not in calls or calls[path].method != "forward"):
            calls[path] = _Call(modules[path], name, seen, output)
        return output

    with ExitStack() as overrides, torch.no_grad():
        for path, module in modules.items():
            for name, _ in inspect.getmembers(type(module), inspect.isfunction):
                if name == "forward" or not (name.startswith("_") or hasattr(nn.Module, name)):
                    overrides.enter_context(
                        _overridden(module, name, partial(watched, path, name, getattr(module, name)))
                    )
        if modules:
            function(sample)
    return calls


def _lifted(
    function: Scores, call: _Call, path: str, logits: Tensor, hint: Callable[..., Tensor], *more: Tensor
) -> Callable[..., Tensor] | None:
    """A hint that fits the module's output replaces it. Class scores from any other module end the pass."""
    if more and len(call.input) != len(logits):  # its branches are not those of single images
        return None
    with torch.no_grad():
        shape = hint(call.input.clone(), *more).shape
    fits = isinstance(call.output, Tensor) and shape == call.output.shape
    if fits or shape == logits.shape:
        return partial(_instead, function, call, hint, not fits)
    if shape == call.input.shape:  # a cleaned image, from a module that this model uses only to classify
        return None
    raise InputError(
        f"A hint of {path or 'the model'} gives shape {tuple(shape)}: neither its output nor class scores."
    )


def _instead(
    function: Scores, call: _Call, hint: Callable[..., Tensor], final: bool, images: Tensor, *more: Tensor
) -> Tensor:
    original = getattr(call.module, call.method)

    def stand_in(*args: Any, **kwargs: Any) -> Tensor:
        with _overridden(call.module, call.method, original):  # the hint may call it
            result = hint(next(iter([*args, *kwargs.values()])), *more)
        if final:
            raise _Scored(result)
        return result

    try:
        with _overridden(call.module, call.method, stand_in):
            return function(images)
    except _Scored as scored:
        return scored.args[0]
