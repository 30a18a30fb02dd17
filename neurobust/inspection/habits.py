"""Finds out, on a few images, how a model must be called and what its answers depend on."""

import operator
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from neurobust.errors import InputError
from neurobust.inspection.calls import DRAWS, Call, name_of
from neurobust.inspection.hints import Hints, gather
from neurobust.inspection.outputs import as_logits
from neurobust.inspection.state import Snapshot
from neurobust.inspection.trace import Trace, trace
from neurobust.runtime.devices import uncompiled
from neurobust.runtime.seeds import seeded

Logits = Callable[[Tensor], Tensor]
_CALLS_TO_SPEND = 20_000  # torch calls, on repeating the model in search of randomness that no generator shows


@dataclass(frozen=True)
class Habits:
    """What the evaluator has to allow for.

    Attributes:
        probabilities: It gives probabilities, and is attacked on the logits behind them.
        random: Two calls on one image can differ.
        ignores_seeds: They differ even under one seed.
        shared_draws: It may draw once for a whole call.
        remembers: Its answers depend on earlier calls, so its state is put back before each.
        batch_dependent: Its answer for an image depends on the others in the batch.
        differentiable: It takes an input that requires a gradient, and its backward pass runs.
        reentrant: That pass needs `backward`, and refuses `autograd.grad`.
        channels_last: It gives the same answers to images in that memory layout, in which a CPU is quicker.
    """

    probabilities: bool
    random: bool
    ignores_seeds: bool
    shared_draws: bool
    remembers: bool
    batch_dependent: bool
    differentiable: bool = True
    reentrant: bool = False
    channels_last: bool = False

    def gradient(self, loss: Tensor, inputs: Tensor) -> Tensor:
        if not self.reentrant:
            return torch.autograd.grad(loss, inputs, materialize_grads=True)[0]
        loss.backward()
        return torch.zeros_like(inputs) if inputs.grad is None else inputs.grad


def study(
    model: nn.Module, sample: Tensor, labels: Tensor | None, batched: bool, passes: Counter[str], lasting: bool
) -> tuple[Logits, int, Hints, Trace, Habits]:
    """The model as a function to logits, their number, and all that was learned about it."""
    state, dtype, resets, optimises, counting = Snapshot(model), torch.float32, True, True, True

    function: Logits

    def call(images: Tensor) -> Any:
        if resets:
            state.restore_values()
        passes["forward"] += len(images) * counting
        with torch.set_grad_enabled(optimises or torch.is_grad_enabled()):
            return model(images.to(dtype, copy=True))  # a copy, since a model may normalise in place

    def at_seed(images: Tensor, seed: int = 0) -> Tensor:
        with seeded(seed, images.device), torch.no_grad():
            return function(images).detach()

    failure = None
    for dtype in dict.fromkeys([torch.float32, *(w.dtype for w in state.weights if w.is_floating_point())]):  # noqa: B007
        try:
            function, probabilities = as_logits(call, sample, labels)
            break
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            failure = failure or error
    else:
        raise InputError(f"The model fails on images of shape {tuple(sample.shape)} (NCHW): {failure}") from failure
    found = trace(model, function, sample.clone())
    optimises, first = found.backward_passes > 0, at_seed(sample)
    if not first.isfinite().all():
        raise InputError("The model gives NaN or infinite logits on clean images.")
    repeats = min(max(_CALLS_TO_SPEND // max(found.calls, 1), 1), 16)
    again = torch.stack([at_seed(sample[:2]) for _ in range(repeats + 1)])
    ignores_seeds = bool((again != again[0]).any())
    if ignores_seeds and _drifts(again):
        raise InputError(
            "The model's answers drift with its earlier calls, through state that cannot be put back, so no accuracy "
            "can be measured. Keep that state in the module's attributes, or reset it at the start of forward."
        )
    random = found.random or ignores_seeds or (state.has_generator and found.calls > 0)
    resets = remembers = False
    if state.restore_values():
        at_seed(1 - sample)
        resets = remembers = ignores_seeds or not torch.equal(first, at_seed(sample))
    dependent = batched and not ignores_seeds and _depends_on_batch(at_seed, sample, first, random)
    shared = random and (found.shared_draws or not found.random or len(sample) < 3)
    if random and not shared:  # a draw for each image grows with the batch
        fewer = trace(model, function, sample[:-1].clone()).draw_sizes
        shared = len(fewer) != len(found.draw_sizes) or any(map(operator.eq, fewer, found.draw_sizes))
    habits = Habits(probabilities, random, ignores_seeds, shared, remembers and not ignores_seeds, dependent)
    with seeded(0, sample.device):
        habits, hints = _with_backward(habits, function, sample, first), gather(model, function, sample, first)
    habits = replace(habits, channels_last=not found.costly and _takes_channels_last(habits, function, sample))
    counting, resets = False, resets and not lasting
    return function, first.shape[1], hints, found, habits


def _drifts(answers: Tensor) -> bool:
    """Whether each answer lies nearer to the next than to those further on, as independent draws would not."""
    rows = answers.flatten(1)
    near, far = ((rows[lag:] - rows[:-lag]).square().mean() for lag in (1, max(len(rows) // 2, 1)))
    return len(rows) > 12 and bool((rows.diff(dim=0) != 0).any(1).all()) and bool(far > 8 * near)


def _depends_on_batch(at_seed: Logits, sample: Tensor, first: Tensor, random: bool) -> bool:
    """Tries the first image among others, and, if there are no draws for that to change, among more."""
    scale = first.std() + 1e-30
    others = sample[1:] if len(sample) > 1 else sample.flip(3)
    usual = first[0] if len(sample) > 1 else at_seed(torch.cat([sample, others]))[0]
    for company in (1 - others, others.flip(2) / 2, others.transpose(0, 3).reshape(others.shape)):
        if (at_seed(torch.cat([sample[:1], company]))[0] - usual).abs().max() > 1e-4 * scale:
            return True
    return not random and len(sample) > 2 and bool((at_seed(sample[:2]) - first[:2]).abs().max() > 0.02 * scale)


def _with_backward(habits: Habits, function: Logits, sample: Tensor, first: Tensor) -> Habits:
    """A model may refuse an input that requires a gradient, or answer otherwise on one."""
    for tried in (habits, replace(habits, reentrant=True)):
        with suppress(RuntimeError, ValueError, TypeError), seeded(0, sample.device), torch.enable_grad():
            logits = function(inputs := sample.clone().requires_grad_())
            if logits.requires_grad:
                tried.gradient(logits[:, 0].sum(), inputs)
            if habits.ignores_seeds or torch.allclose(logits, first, atol=0.05 * float(first.std())):
                return tried
    return replace(habits, differentiable=False)


class _DrawsInOrder(TorchFunctionMode):
    """A seed gives each element the same draw, however its tensor lies in memory."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = Call(func, name_of(func), args, kwargs or {})
        return (call.mapped(Tensor.contiguous) if call.name in DRAWS and not call.in_place else call).run()


def _takes_channels_last(habits: Habits, function: Logits, sample: Tensor) -> bool:
    """A model may refuse that layout in `view`, going forward or backward, or misread it outside torch."""

    def logits_for(images: Tensor) -> Tensor:
        with seeded(0, images.device), uncompiled(), _DrawsInOrder():
            return function(images)

    other = sample.contiguous(memory_format=torch.channels_last)
    if sample.device.type != "cpu" or other.is_contiguous():
        return False
    try:
        usual, logits = logits_for(sample).detach(), logits_for(other.requires_grad_(habits.differentiable))
        with seeded(0, sample.device):  # once more, as it will be called
            if (again := function(other)).requires_grad and other.requires_grad:
                habits.gradient(again[:, 0].sum(), other)
    except Exception:  # it is someone else's code, and runs in the usual layout
        return False
    return torch.allclose(logits, usual, atol=(0.02 if habits.random else 1e-4) * float(usual.std()))
