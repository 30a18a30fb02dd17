"""Everything that a model could remember from one call to the next."""

import inspect
import random
import sys
import threading
from collections import deque
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_LIBRARIES = {*sys.stdlib_module_names, "torch", "lightning", "neurobust", "numpy", "transformers"} - {
    "__main__",
    "types",
}
_LOCKS = (type(threading.Lock()), type(threading.RLock()))
_LONGEST = 10_000  # a longer list is data, and its items are not followed


class Override(partial[Any]):
    """A method that the evaluator has put on a module for a while. Like a hook, it is no part of the model's state."""


class Snapshot:
    """The tensors and containers that can be reached from a model, through modules, optimisers and closures.

    Attributes:
        weights: Its parameters.
        has_generator: Whether it holds a random generator of its own.
    """

    def __init__(self, model: Any) -> None:
        self._containers: list[tuple[Any, Any]] = []
        self._tensors: list[tuple[Tensor, Tensor]] = []
        self.has_generator = False
        waiting, met = [model], {}
        while waiting:
            if id(part := waiting.pop()) not in met:
                met[id(part)] = part
                waiting += self._record(part)
        self.weights = [tensor for tensor, _ in self._tensors if isinstance(tensor, nn.Parameter)]
        self._training = [(weight, weight.requires_grad, weight.grad) for weight in self.weights]

    def _record(self, part: Any) -> list[Any]:
        """Keeps a copy of one object's own state, and returns the objects that it holds."""
        if isinstance(part, Tensor):
            if part.layout == torch.strided and not (part.is_inference() or part.is_quantized or part.is_meta):
                self._tensors.append((part, part.detach().clone()))
        elif isinstance(part, _GENERATORS):
            self.has_generator = True
        elif isinstance(part, dict | list | deque | set):
            self._containers.append((part, dict(part) if isinstance(part, dict) else list(part)))
            held = [item for key, item in part.items() if "_hooks" not in str(key)] if isinstance(part, dict) else part
            return list(held) if len(part) <= _LONGEST else []
        elif isinstance(part, tuple):
            return list(part)
        elif isinstance(part, torch.jit.ScriptModule):
            return [*part.parameters(), *part.buffers()]
        elif isinstance(part, nn.Module | torch.optim.Optimizer):
            return [vars(part)]
        elif isinstance(part, partial):
            return [part.func, part.args, *part.keywords.values()]
        elif inspect.ismethod(part):
            return [part.__self__]
        elif inspect.isfunction(part):
            return [] if _from_library(part) else _called_by(part)
        elif hasattr(part, "__dict__") and not _from_library(type(part)):
            # What holds a lock, such as a memory pool, is shared with others. Rewinding it would corrupt it.
            shared = inspect.isclass(part) or any(isinstance(each, _LOCKS) for each in vars(part).values())
            return [] if shared else [vars(part)]
        return []

    def restore_values(self) -> bool:
        """Undoes what calls have changed, and says whether there was anything."""
        changed = False
        for container, content in self._containers:
            now, then = _items(container), _items(content)
            if len(now) != len(then) or any(a is not b for a, b in zip(now, then, strict=True)):
                ours = (
                    {k: v for k, v in container.items() if isinstance(v, Override)}
                    if isinstance(container, dict)
                    else {}
                )
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(
                    content | ours if ours else content
                )
                changed = True
        for tensor, value in self._tensors:
            if (tensor.shape, tensor.dtype) != (value.shape, value.dtype):
                tensor.data, changed = value.clone(), True
        for (tensor, value), differs in zip(self._tensors, _differing(self._tensors), strict=True):
            if differs and not value.isnan().any():
                tensor.data.copy_(value)
                changed = True
        return changed

    def restore(self) -> None:
        """The values, and also each weight's gradient and whether it is trained."""
        self.restore_values()
        for weight, trained, gradient in self._training:
            weight.requires_grad_(trained).grad = gradient


def _differing(pairs: list[tuple[Tensor, Tensor]]) -> list[bool]:
    """Whether the two of each pair differ. Those on a GPU are read at once, since the host waits for each reading."""
    flags = [(first != second).any() for first, second in pairs if not first.is_cpu]
    read = iter(torch.stack([flag.to(flags[0].device) for flag in flags]).tolist() if flags else ())
    return [not torch.equal(first, second) if first.is_cpu else next(read) for first, second in pairs]


def _from_library(part: Any) -> bool:
    return str(part.__module__).partition(".")[0] in _LIBRARIES


def _called_by(function: Any) -> list[Any]:
    """The modules and functions that it names, also in a list or a dict. Its other variables are left alone."""
    try:
        seen = inspect.getclosurevars(function)
    except ValueError:  # a variable of its closure has no value yet
        return []
    named = [*seen.nonlocals.values(), *seen.globals.values()]
    held = [item for each in named if isinstance(each, list | tuple | dict) for item in _items(each)[:_LONGEST]]
    return [each for each in (*named, *held) if isinstance(each, nn.Module) or inspect.isfunction(each)]


def _items(container: Any) -> list[Any]:
    items = container.values() if isinstance(container, dict) else container
    return [item for item in items if not isinstance(item, Override)]
