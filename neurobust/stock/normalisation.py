"""Puts a model's normalisation inside it, so that budgets stay in pixels, and notices where one is missing."""

import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from neurobust.errors import InputError
from neurobust.stock.libraries import Declared, declared_by, library_of

Channels = float | Sequence[float] | Tensor | np.ndarray  # one value, or one for each channel


class Normalised(nn.Module):
    """Gives `model` (images - mean) / std. `origin` says where those came from."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: nn.Module, mean: Channels, std: Channels, origin: str | None = None) -> None:
        super().__init__()
        self.model, self._origin, self.training = model, origin, getattr(model, "training", False)
        self.values = _numbers(mean, "mean"), _numbers(std, "std")
        if min(self.values[1]) <= 0:
            raise InputError(f"std must be above 0, not {std}.")
        for name, values in zip(("mean", "std"), self.values, strict=True):
            self.register_buffer(name, torch.tensor(values).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Any:
        return self.model(((images - self.mean) / self.std).to(images.dtype))

    @property
    def note(self) -> str:
        mean, std = (", ".join(f"{each:.4g}" for each in values) for values in self.values)
        origin = f"as {self._origin} says" if self._origin else "as given"
        return f"The model's input was normalised with mean {mean} and std {std}, {origin}. The budget is in pixels."


def _numbers(values: Channels, name: str) -> list[float]:
    try:
        numbers = torch.as_tensor(values, dtype=torch.float64, device="cpu").flatten()
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be a number, or one for each channel, not {values!r}.") from error
    if not len(numbers) or not numbers.isfinite().all():
        raise InputError(f"{name} must be finite numbers, not {values!r}.")
    return numbers.tolist()


def check_normalisation(mean: Channels | None, std: Channels | None) -> None:
    """Refuses values that no model could mean."""
    if (mean is None) != (std is None):
        raise InputError("Give both mean and std, or neither.")
    if mean is not None and std is not None and max(Normalised(nn.Identity(), mean, std).values[0]) > 1:
        raise InputError(f"mean and std are for images in [0, 1], so mean cannot be {mean}. Divide both by 255.")


def with_normalisation(model: nn.Module, sample: Tensor, mean: Channels | None, std: Channels | None) -> nn.Module:
    """The model behind `mean` and `std`, or behind its own if it is a bare stock model that declares them."""
    check_normalisation(mean, std)
    if mean is None or std is None:
        declared = declaration_of(model)
        if declared is None or declared.retrained or unnormalised_part(model, sample) is None:
            return model
        whole = Normalised(model, declared.mean, declared.std, declared.origin)
    elif any(isinstance(part, Normalised) for part in model.modules()):
        raise InputError("This model normalises its input itself. Leave out mean and std.")
    else:
        whole = Normalised(model, mean, std)
    if counts := {len(values) for values in whole.values} - {1, sample.shape[1]}:
        raise InputError(f"mean and std must have 1 value or the images' {sample.shape[1]}, not {counts.pop()}.")
    whole.mean, whole.std = whole.mean.to(sample.device), whole.std.to(sample.device)
    return whole


def declaration_of(model: Any) -> Declared | None:
    """That of a stock model as its library built it, also under `torch.compile` or `DataParallel`."""
    model = getattr(model, "_orig_mod", model)
    return declared_by(model.module if isinstance(model, nn.DataParallel) else model)


class _Reached(BaseException):
    """Ends a pass at a stock model's first convolution."""


def unnormalised_part(model: nn.Module, sample: Tensor) -> nn.Module | None:
    """A stock model in or behind `model` whose first convolution is handed values from 0 to 1, if there is one."""
    stock = [part for part in _parts(model) if library_of(part)]
    if not stock or any(isinstance(part, Normalised) for part in model.modules()):
        return None
    found: list[nn.Module] = []

    def look(owner: nn.Module, values: Tensor) -> None:
        found.extend([owner] * bool(values.min() > -0.01 and values.max() < 1.01))
        raise _Reached

    with ExitStack() as hooks, suppress(_Reached, RuntimeError, ValueError, AssertionError), torch.no_grad():
        for owner in stock:
            # Inception takes normalised input and scales it once more, so there the entrance is what counts.
            entrance = [owner] * bool(getattr(owner, "transform_input", False))
            for part in (*entrance, *(each for each in owner.modules() if isinstance(each, nn.Conv2d))):
                hooks.enter_context(part.register_forward_pre_hook(lambda _, given, by=owner: look(by, given[0])))
        black_and_white = torch.zeros_like(sample[:2])
        black_and_white[..., sample.shape[3] // 2 :] = 1
        with torch.compiler.set_stance("force_eager"):
            model(black_and_white)
    return found[0] if found else None


def _parts(model: nn.Module) -> Iterator[nn.Module]:
    """Its modules, and for a plain function those that it names."""
    yield from model.modules()
    with suppress(AttributeError, TypeError, ValueError):
        named = inspect.getclosurevars(model.function)  # type: ignore[arg-type]
        for each in (*named.nonlocals.values(), *named.globals.values()):
            yield from each.modules() if isinstance(each, nn.Module) else ()
