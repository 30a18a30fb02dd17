"""Lets attacks use a model, and leaves it as it was."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from neurobust.errors import InputError
from neurobust.inspection.state import Snapshot
from neurobust.runtime.caching import weights_at_rest
from neurobust.runtime.devices import device_of

Model = nn.Module | Callable[[Tensor], Any]


class Function(nn.Module):
    """A plain function as a module. The modules that it calls stay in the modes that they are in."""

    def __init__(self, function: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, images: Tensor) -> Any:
        return self.function(images)


def as_module(model: Model) -> nn.Module:
    if not callable(model) or isinstance(model, type):
        raise InputError(f"model must be a module or a function from images to logits, not {model!r:.80}.")
    return model if isinstance(model, nn.Module) else Function(model)


def left_training(model: nn.Module) -> list[nn.Module]:
    """The modules in train mode inside one in eval mode, such as dropout that is meant to stay on."""
    resting = [module for module in model.modules() if not getattr(module, "training", False)]
    return [inner for module in resting for inner in module.modules() if getattr(inner, "training", False)]


@contextmanager
def frozen_eval(model: nn.Module, sample: Tensor) -> Iterator[tuple[nn.Module, Snapshot]]:
    """The model in eval mode on the sample's device, and its state, which is put back afterwards.

    Weights in half precision are used through a float32 copy, unless the model insists on its own type.
    """
    if any(isinstance(module, LazyModuleMixin) for module in model.modules()):
        with _in_eval_mode(model), torch.no_grad():
            model(sample.clone())
    tensors = list(chain(model.parameters(), model.buffers()))
    if device_of(model, sample.device) != sample.device or any(tensor.is_inference() for tensor in tensors):
        model = copy.deepcopy(model).to(sample.device)
    if any(tensor.dtype in (torch.float16, torch.bfloat16) for tensor in tensors):
        with suppress(RuntimeError), _in_eval_mode(widened := copy.deepcopy(model).float()):
            widened(sample.clone())
            model = widened
    state = Snapshot(model)
    may_recur = sample.is_cuda and any(isinstance(module, nn.RNNBase | Function) for module in model.modules())
    try:
        with _in_eval_mode(model), weights_at_rest(), _differentiable_rnns() if may_recur else nullcontext():
            for weight in state.weights:
                weight.grad = None
            yield model, state
    finally:
        state.restore()


@contextmanager
def _differentiable_rnns() -> Iterator[None]:
    """cuDNN has no backward pass for an RNN in eval mode, so one that records a gradient runs on torch's own kernels.

    The hooks are on all modules, since a plain function does not say which it calls.
    """
    cudnn, usual = torch.backends.cudnn, torch.backends.cudnn.enabled

    def before(module: nn.Module, *_: Any) -> None:
        if isinstance(module, nn.RNNBase) and torch.is_grad_enabled():
            cudnn.enabled = False

    def after(module: nn.Module, *_: Any) -> None:
        if isinstance(module, nn.RNNBase):
            cudnn.enabled = usual

    with register_module_forward_pre_hook(before), register_module_forward_hook(after, always_call=True):
        yield


@contextmanager
def training(modules: Sequence[nn.Module]) -> Iterator[None]:
    """These modules are in train mode for the block."""
    with _keeping_modes(modules):
        for module in modules:
            module.training = True
        yield


@contextmanager
def _keeping_modes(modules: Iterable[nn.Module]) -> Iterator[None]:
    modes = [(module, module.training) for module in modules if hasattr(module, "training")]
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode


@contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    """As after `model.eval()`, except for the modules that were left training."""
    kept = left_training(model)
    with _keeping_modes(model.modules()):
        try:
            if getattr(model, "training", False):
                model.eval()
        except NotImplementedError:  # an exported part has its mode built in
            for module in model.modules():
                module.training = False
        with training(kept):
            yield
