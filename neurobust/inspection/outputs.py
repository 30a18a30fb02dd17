"""Turns whatever a classifier returns into logits that make the same decisions."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from neurobust.errors import InputError
from neurobust.inspection.calls import name_of
from neurobust.runtime.devices import uncompiled

_KEYS = ("logits", "logit", "out", "output", "scores", "probs", "probabilities")
_BELOW_ALL = 20  # how far under the other logits a class that is masked by -inf is put


def _entries(output: Any, count: int) -> list[Tensor]:
    """All that may be the scores in a tensor, a tuple, a list, a dict or an object with `logits`."""
    output = getattr(output, "logits", output)
    if isinstance(output, Mapping):
        output = next((output[key] for key in _KEYS if key in output), list(output.values()))
    parts = output if isinstance(output, tuple | list) else [output]
    if not (fitting := [each for each in parts if isinstance(each, Tensor) and _fits(each, count)]):
        given = (
            f"{output.dtype} of shape {tuple(output.shape)}" if isinstance(output, Tensor) else type(output).__name__
        )
        raise InputError(f"The model must give logits of shape (images, classes), not {given}.")
    return fitting


def scores_in(output: Any, count: int, width: int | None = None) -> Tensor:
    """(images, classes or 1): the first entry of that width, or else the first."""
    entries = _entries(output, count)
    return next((each for each in entries if each.numel() // count == width), entries[0]).reshape(count, -1).float()


def _width_of_scores(output: Any, count: int, labels: Tensor | None) -> int:
    """Logits may stand before or after features or a loss, so the labels decide. A tie goes to the first."""

    def merit(entry: Tensor) -> tuple[bool, int]:
        right = 0 if labels is None else int((entry.argmax(1).cpu() == labels[:count]).sum())
        return entry.shape[1] > (1 if labels is None else max(int(labels.max()), 1)), right

    return max((each.reshape(count, -1) for each in _entries(output, count)), key=merit).shape[1]


def _fits(tensor: Tensor, count: int) -> bool:
    sides = [side for side in tensor.shape if side != 1]
    return tensor.is_floating_point() and (len(sides) <= 1 if count == 1 else sides[:1] == [count] and len(sides) <= 2)


class _LastSquash(TorchFunctionMode):
    """Keeps the input and the result of the latest softmax or sigmoid."""

    seen: tuple[Tensor, Tensor] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        squashes = name_of(func) in ("softmax", "sigmoid", "special_expit") and args
        before = args[0].clone() if squashes else None
        result = func(*args, **(kwargs or {}))
        self.seen = self.seen if before is None else (before, result)
        return result


def as_logits(
    call: Callable[[Tensor], Any], sample: Tensor, labels: Tensor | None
) -> tuple[Callable[[Tensor], Tensor], bool]:
    """The model as a function to logits, and whether it gives probabilities itself."""

    width = _width_of_scores(call(sample), len(sample), labels)

    def plain(images: Tensor) -> Tensor:
        return scores_in(call(images), len(images), width)

    def squashed(images: Tensor) -> tuple[Tensor, Tensor | None]:
        with uncompiled(), _LastSquash() as last:
            scores = plain(images)
        with torch._C.DisableTorchFunction():
            direct = last.seen is not None and torch.equal(last.seen[1].flatten().float(), scores.flatten())
        return scores, last.seen[0].reshape(scores.shape).float() if last.seen and direct else None

    def unsquashed(images: Tensor) -> Tensor:
        scores, logits = squashed(images)
        if logits is None:  # a hint in the model's place gives scores of its own
            scores = _widened(scores, 1 - scores)
            return scores.clamp_min(1e-37).log() if _are_probabilities(scores) else scores
        logits = _unmasked(_widened(logits, torch.zeros_like(logits)))
        with torch._C.DisableTorchFunction():  # probabilities can tie where logits do not, and the model's tie decides
            chosen, values = _widened(scores, 1 - scores).argmax(1, keepdim=True), logits.detach()
            lift = values.amax(1, keepdim=True) - values.gather(1, chosen)
            correction = torch.zeros_like(values).scatter(1, chosen, 1.001 * lift + 1e-4 * (lift > 0))
        return logits + correction

    first, logits = squashed(sample)
    if width == 1:  # a single logit would leave [0, 1] on some odd image
        first = torch.cat([first, *(plain(odd) for odd in (1 - sample, sample.round(), 0 * sample, 0 * sample + 1))])
    if logits is not None or _are_probabilities(_widened(first, 1 - first)):
        return unsquashed, True
    if first.shape[1] == 1:
        return lambda images: _widened(scores := plain(images), torch.zeros_like(scores)), False
    return (lambda images: _unmasked(plain(images))) if (first < -1e8).any() else plain, False


def _are_probabilities(scores: Tensor) -> bool:
    with torch._C.DisableTorchFunction():
        return bool((scores >= 0).all() & ((scores.sum(1) - 1).abs() < 1e-3).all())


def _widened(scores: Tensor, rest: Tensor) -> Tensor:
    """One score is that of class 1 among two."""
    return torch.cat([rest, scores], 1) if scores.shape[1] == 1 else scores


def _unmasked(logits: Tensor) -> Tensor:
    with torch._C.DisableTorchFunction():
        masked = logits.detach() < -1e8
        floor = logits.detach().masked_fill(masked, math.inf).amin(1, keepdim=True) - _BELOW_ALL
    return torch.where(masked, floor, logits)
