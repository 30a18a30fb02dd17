"""One call of a torch function, as a `TorchFunctionMode` sees it."""

import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

BACKWARD = {"backward", "grad"}
EXPORTS = {"numpy", "array", "tolist", "dlpack"}
IMPORTS = {"tensor", "as_tensor", "asarray", "new_tensor"}
SOMETIMES_DRAWS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout", "rrelu"}
DRAWS = {
    *("rand", "rand_like", "randn", "randn_like", "randint", "randint_like", "randperm", "random", "normal", "uniform"),
    *("bernoulli", "multinomial", "poisson", "exponential", "cauchy", "geometric", "log_normal", "gumbel_softmax"),
    *SOMETIMES_DRAWS,
}
_PRODUCTS = {"linear", "matmul", "mm", "addmm", "bmm", "einsum", "bilinear", "lstm_cell", "gru_cell"}
_BLANKS = {"zeros", "ones", "empty", "full", "rand", "randn", "randint"}
_FORMS = {"size", "dim", "len", "numel", "stride", "data_ptr", "hash"}
_IN_PLACE_OPERATORS = {f"__i{name}__" for name in ("add", "sub", "mul", "div", "truediv", "floordiv", "and", "or")}


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)


def _mapped(function: Callable[[Tensor], Any], value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_mapped(function, item) for item in value)
    return function(value) if isinstance(value, Tensor) else value


@lru_cache(4096)
def name_of(function: Any) -> str:
    """`add` for `torch.add`, `x.add_`, `x + y` and `aten.add.Tensor` alike, and `.data` for that attribute."""
    name = getattr(function, "__name__", "")
    if name in ("__get__", "__set__"):
        return "." + getattr(function.__self__, "__name__", "") + "=" * (name == "__set__")
    return name[3:-2] if name in _IN_PLACE_OPERATORS else name.partition(".")[0].strip("_")


@lru_cache(4096)
def _values_read(name: str) -> int | None:
    """Of how many of its tensors a call reads the values. None is all."""
    attribute = name[:1] == "." and name not in (".data", ".data=", ".T", ".mT", ".real", ".imag")
    if attribute or name in _FORMS or name.startswith(("new", "is_")) or name.removesuffix("_like") in _BLANKS:
        return 0
    return 1 if name == "to" or name.endswith("_as") else None


def in_custom_function() -> bool:
    """Whether the forward pass of an `autograd.Function` is running. It brings its own backward pass."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def in_transform() -> bool:
    """Whether a transform of `torch.func` is running."""
    return torch._C._functorch.peek_interpreter_stack() is not None


@dataclass(slots=True)
class Call:
    function: Callable[..., Any]
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    _tensors: list[Tensor] | None = None

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if len(self.args) > position else self.kwargs.get(name, default)

    def mapped(self, function: Callable[[Tensor], Any]) -> "Call":
        """The same call, with each tensor replaced."""
        kwargs = {key: _mapped(function, value) for key, value in self.kwargs.items()}
        return Call(self.function, self.name, _mapped(function, self.args), kwargs)

    @property
    def input(self) -> Any:
        return self.argument(0, "input")

    @property
    def tensors(self) -> list[Tensor]:
        """Those whose values the result depends on: `zeros_like(x)` and `y.to(x)` read only the form of x."""
        if self._tensors is None:
            count = _values_read(self.name)
            self._tensors = list(tensors_in((*self.args, *self.kwargs.values())))[:count] if count != 0 else []
        return self._tensors

    @property
    def in_place(self) -> bool:
        raw = getattr(self.function, "__name__", "").partition(".")[0]
        changes = raw in _IN_PLACE_OPERATORS or self.name in ("setitem", ".data=") or self.kwargs.get("inplace", False)
        return changes or (raw.endswith("_") and not raw.endswith("__"))

    @property
    def is_layer(self) -> bool:
        """Whether it is a convolution or a matrix product."""
        return self.name in _PRODUCTS or self.name.startswith("conv")


class ByTensor[T]:
    """Notes on tensors that do not keep them alive. torch's own such dict would double the cost of every call."""

    def __init__(self) -> None:
        self._notes: dict[int, tuple[Any, T]] = {}

    def __contains__(self, tensor: object) -> bool:
        return id(tensor) in self._notes

    def __getitem__(self, tensor: Tensor) -> T:
        return self._notes[id(tensor)][1]

    def __setitem__(self, tensor: Tensor, note: T) -> None:
        self._notes[id(tensor)] = weakref.ref(tensor, partial(_forget, weakref.ref(self), id(tensor))), note

    def __bool__(self) -> bool:
        return bool(self._notes)

    def discard(self, key: int) -> None:
        """Drops the note on the tensor with this id."""
        self._notes.pop(key, None)


def _forget(owner: "weakref.ref[ByTensor[Any]]", key: int, _: Any) -> None:
    if (notes := owner()) is not None:
        notes.discard(key)
