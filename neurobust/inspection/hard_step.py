"""Finds a hard step inside a model: a tensor, the size of the images, that small changes to them do not move."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from neurobust.inspection.target import Target
from neurobust.runtime.devices import uncompiled
from neurobust.runtime.seeds import seeded

_SAMPLE = 3
_MOST_TENSORS = 64  # preprocessing comes first; later tensors of the images' size are a network's features
_NUDGE = 1e-4
_ROUNDING = 2e-6  # of the difference between two images; a straight-through estimator's levels are only this exact


class _Reached(BaseException):
    """Ends a forward pass early. No `except Exception` in the model can catch it."""


class _Watching(TorchFunctionMode):
    """Hands each result that has the images' size to `visit`, with its number, and goes on with what that returns."""

    def __init__(self, images: Tensor, visit: Callable[[int, Tensor], Tensor]) -> None:
        super().__init__()
        self._size, self._visit, self._count = (len(images), images.numel()), visit, 0

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, Tensor) or (*result.shape[:1], result.numel()) != self._size:
            return result
        self._count += result.is_floating_point()
        return self._visit(self._count - 1, result) if result.is_floating_point() else result


def _first_tensors(target: Target, images: Tensor, count: int) -> list[Tensor]:
    found: list[Tensor] = []

    def keep(number: int, result: Tensor) -> Tensor:
        found.append(result.detach().float().reshape(images.shape).clone())
        if number + 1 == count:
            raise _Reached
        return result

    target.passes["forward"] += len(images)
    inputs = images.clone().requires_grad_(
        target.habits.differentiable
    )  # as in an attack, so that the model takes the same path
    with suppress(_Reached), torch.enable_grad(), uncompiled(), _Watching(images, keep):
        target.function(inputs)
    return found


def find_hard_step(target: Target, like: Tensor) -> int | None:
    """The number of the first such tensor among the model's results of that size, tried on random images.

    A step that is taken outside torch, or in TorchScript, shows only once a torch function is applied to its output.
    """
    with seeded(0, like.device):
        images, others = 0.01 + 0.98 * torch.rand(2, min(_SAMPLE, target.batch_size), *like.shape[1:]).to(like)
        nudged = images + _NUDGE * torch.randn_like(images).sign()

    def seen(images: Tensor) -> list[Tensor]:
        with seeded(0, like.device):
            return _first_tensors(target, images, _MOST_TENSORS)

    for number, (here, near, far, again) in enumerate(zip(*map(seen, (images, nudged, others, images)), strict=False)):
        rounding = _ROUNDING * (far - here).abs().mean()
        moved, differs = (((there - here).abs() > rounding).float().mean() for there in (near, far))
        if moved < differs / 4 and torch.equal(here, again):  # memory that is not yet written can look like a step
            return number
    return None


@dataclass(frozen=True)
class HardStep:
    """The result of a model that `find_hard_step` has numbered."""

    target: Target
    number: int

    def output(self, images: Tensor) -> Tensor:
        """What the step makes of the images. The rest of the model does not run."""
        return _first_tensors(self.target, images, self.number + 1)[-1]

    def bypassed(self) -> Target:
        """The same logits. Their gradient is that at the step's output."""

        def function(images: Tensor) -> Tensor:
            carrier = images - images.detach()

            def reconnect(number: int, result: Tensor) -> Tensor:
                if number != self.number:
                    return result
                with torch.enable_grad():
                    return result.detach() + carrier.reshape(result.shape).to(result)

            with uncompiled(), _Watching(images, reconnect):
                return self.target.function(images if self.target.habits.differentiable else images.detach())

        return replace(self.target, function=function, differentiable=True)
