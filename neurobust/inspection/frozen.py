"""Lets attacks use a model, and leaves it as it was."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import nn

from neurobust.runtime.devices import device_of


@contextmanager
def frozen_eval(model: nn.Module, device: torch.device) -> Iterator[nn.Module]:
    """The model in eval mode and frozen; a copy if its weights are not ordinary float32 tensors on `device`."""
    tensors = list(chain(model.parameters(), model.buffers()))
    unusable = any(t.is_inference() or (t.is_floating_point() and t.dtype != torch.float32) for t in tensors)
    if unusable or device_of(model, device) != device:
        model = copy.deepcopy(model).to(device, torch.float32)
    modes = [(module, module.training) for module in model.modules()]
    weights = [(weight, weight.requires_grad, weight.grad) for weight in model.parameters()]
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
    ]
    try:
        for weight, _, _ in weights:
            weight.requires_grad_(False).grad = None
        yield model.eval()
    finally:
        for module, training in modes:
            module.training = training
        for weight, requires_grad, grad in weights:
            weight.requires_grad_(requires_grad).grad = grad
        for module, name, buffer, value in buffers:
            if not torch.equal(buffer, value):
                buffer.data = value
            setattr(module, name, buffer)
