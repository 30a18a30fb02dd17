"""Follows values through NumPy, by repeating its arithmetic in torch beside it.

Each element of a followed array has a number, which says what value of that computation it holds; 0 is a constant.
The numbers lie in memory as the elements do, so every view of an array finds its own. Moving elements moves numbers.
"""

import inspect
from bisect import bisect_right, insort
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

_MOVES = {
    "stack",
    "concatenate",
    "vstack",
    "hstack",
    "dstack",
    "pad",
    "tile",
    "repeat",
    "roll",
    "take",
    "reshape",
    "ravel",
}
_SAME = {"copy", "astype", "round", "around", "rint", "floor", "ceil", "trunc"}  # rounding is the identity
_REDUCTIONS = {"add": "sum", "maximum": "max", "minimum": "min", "multiply": "prod"}


class Tape:
    """The torch computation of one pass, and the arrays that hold its values. It keeps them all alive."""

    def __init__(self) -> None:
        self._values, self._starts = list[Tensor](), [1]
        self._addresses, self._arrays = list[int](), dict[int, tuple[np.ndarray, np.ndarray]]()

    def follow(self, array: np.ndarray, value: Tensor) -> "Followed":
        """The array, as holding this differentiable value."""
        start = self._starts[-1]
        self._values.append(value.cpu().expand(array.shape).flatten())
        self._starts.append(start + array.size)
        return self.numbered(array, np.arange(start, start + array.size).reshape(array.shape))

    def numbered(self, array: np.ndarray, numbers: Any) -> "Followed":
        """The array, with these numbers. None leaves those that it has, or else makes it a constant."""
        if self.numbers_of(array) is None:
            low, high = np.lib.array_utils.byte_bounds(array)
            insort(self._addresses, low)
            self._arrays[low] = array, np.zeros((high - low) // array.itemsize, np.int64)
        if numbers is not None:
            self.numbers_or_zeros(array)[...] = numbers
        followed = array.view(Followed)
        followed.tape = self
        return followed

    def numbers_of(self, array: np.ndarray) -> np.ndarray | None:
        address = array.ctypes.data
        if not (place := bisect_right(self._addresses, address)):
            return None
        (owner, numbers), size = self._arrays[low := self._addresses[place - 1]], array.itemsize
        if owner.itemsize != size or address >= low + size * len(numbers):
            return None
        strides = [stride // size * 8 for stride in array.strides]
        return np.ndarray(array.shape, np.int64, numbers, (address - low) // size * 8, strides)

    def numbers_or_zeros(self, array: Any) -> np.ndarray:
        numbers = self.numbers_of(array) if isinstance(array, np.ndarray) else None
        return np.zeros(np.shape(array), np.int64) if numbers is None else numbers

    def value_of(self, array: np.ndarray) -> Tensor | None:
        """The differentiable value that it holds, unless all of it is constant."""
        if (numbers := self.numbers_of(array)) is None or not numbers.any():
            return None
        numbers = numbers.flatten()
        parts, value = np.searchsorted(self._starts, numbers, "right") - 1, _as_tensor(array).flatten()
        for part in np.unique(parts[parts >= 0]):
            (places,) = np.nonzero(parts == part)
            taken = self._values[part][torch.from_numpy(numbers[places] - self._starts[part])]
            value = value.index_put((torch.from_numpy(places),), taken.to(value.dtype))
        return value.view(array.shape)

    def run(self, function: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any], twin: Any = None) -> Any:
        """Calls a function of NumPy, and follows its results. `twin` finds the same in `torch._numpy`."""
        if not args and (first := next(iter(inspect.signature(function).parameters))) in kwargs:
            args = (kwargs.pop(first),)
        plain_args, plain_kwargs = tree_map(_plain, (args, kwargs))
        values, twin = None, _named("divide") if name == "floor_divide" else twin  # rounding is the identity
        if twin is not None and name not in (*_MOVES, *_SAME):  # first, since the call may write to its arguments
            with (
                suppress(Exception),
                torch._C.DisableTorchFunction(),
                torch.enable_grad(),
            ):  # the result is then constant
                values = self._in_torch(twin, plain_args, plain_kwargs)
        result = function(*plain_args, **plain_kwargs)
        parts = list(result) if isinstance(result, tuple) else [result]
        for place, part in enumerate(parts):
            if not isinstance(part, np.ndarray) or not part.size or part.dtype.kind not in "fciu":
                continue
            if name in _SAME:
                parts[place] = self.numbered(part, self.numbers_or_zeros(plain_args[0]))
            elif name in _MOVES:
                sources = plain_args[0]
                numbers = (
                    [*map(self.numbers_or_zeros, sources)]
                    if isinstance(sources, list | tuple)
                    else self.numbers_or_zeros(sources)
                )
                others = [None if each is part else each for each in plain_args[1:]]  # `out` must keep its values
                parts[place] = self.numbered(part, self._moved(function, numbers, others, plain_kwargs))
            elif values is not None and values[place].requires_grad and values[place].shape == part.shape:
                with torch._C.DisableTorchFunction(), torch.enable_grad():
                    parts[place] = self.follow(part, values[place])
            else:
                parts[place] = self.numbered(part, 0 if "out" in kwargs else None)
        return parts[0] if not isinstance(result, tuple) else getattr(result, "_make", tuple)(parts)

    def _moved(self, function: Callable[..., Any], numbers: Any, args: Any, kwargs: dict[str, Any]) -> np.ndarray:
        """Padding by anything but copies would make up numbers."""
        copies = {"edge", "reflect", "symmetric", "wrap"} & {
            each for each in (*args, *kwargs.values()) if isinstance(each, str)
        }
        if function is np.pad and not copies:
            return np.pad(numbers, args[0] if args else kwargs["pad_width"])
        return function(numbers, *args, **{key: each for key, each in kwargs.items() if key not in ("dtype", "out")})

    def _in_torch(self, twin: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        from torch import _numpy  # NumPy's interface on tensors

        def lifted(each: Any) -> Any:
            if not isinstance(each, np.ndarray):
                return each.item() if isinstance(each, np.generic) else each
            value = self.value_of(each)
            return _numpy.asarray(torch.from_numpy(each.copy()) if value is None else value)

        kwargs = {key: each for key, each in kwargs.items() if key not in ("out", "dtype", "where", "casting", "subok")}
        results = twin(_numpy)(*tree_map(lifted, args), **tree_map(lifted, kwargs))
        return [each.tensor for each in tree_leaves(results)]


def _plain(value: Any) -> Any:
    return value.view(np.ndarray) if isinstance(value, Followed) else value


def _as_tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(array, array.dtype if array.dtype.kind in "fc" else np.float32))


def _named(*path: str) -> Callable[[Any], Any]:
    return lambda module: reduce(getattr, path, module)


def _method(name: str) -> Callable[..., Any]:
    def method(self: "Followed", *args: Any, **kwargs: Any) -> Any:
        kind = "reshape" if name == "flatten" else name
        return self.tape.run(getattr(np.ndarray, name), kind, (self, *args), kwargs, _named(name))

    return method


class Followed(np.ndarray):
    """An array that computes what any would, and tells its tape. Compiled code, such as SciPy's, loses the trail."""

    tape: Tape

    def __array_finalize__(self, source: Any) -> None:
        self.tape = getattr(source, "tape", None) or Tape()

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        name = {"__call__": ufunc.__name__, "reduce": _REDUCTIONS.get(ufunc.__name__)}.get(method)
        kwargs = {"axis": 0} | kwargs if method == "reduce" else kwargs
        return self.tape.run(getattr(ufunc, method), name or "", inputs, kwargs, name and _named(name))

    def __array_function__(self, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        path = (*(each for each in ("linalg", "fft") if each in func.__module__), func.__name__)
        return self.tape.run(func, func.__name__, args, dict(kwargs), _named(*path))

    def __getitem__(self, key: Any) -> Any:
        part, numbers = _plain(self)[key := tree_map(_plain, key)], self.tape.numbers_of(self)
        if not isinstance(part, np.ndarray) or not part.size or numbers is None:
            return part
        return self.tape.numbered(part, None if np.may_share_memory(part, _plain(self)) else numbers[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        _plain(self)[key := tree_map(_plain, key)] = _plain(value)
        if (numbers := self.tape.numbers_of(self)) is not None:
            numbers[key] = self.tape.numbers_or_zeros(value)

    copy, astype, round, dot = map(_method, ("copy", "astype", "round", "dot"))
    reshape, flatten, ravel, repeat, take = map(_method, ("reshape", "flatten", "ravel", "repeat", "take"))
