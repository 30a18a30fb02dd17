"""Lets attacks use a model and the random generators, and leaves both as they were."""

import copy
import random
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn


def derive_seed(*parts: object) -> int:
    """A seed that depends on `parts` alone."""
    return zlib.crc32(repr(parts).encode())


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the generators of torch, NumPy and Python for the block, and restores them after it."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"):
        try:
            torch.default_generator.manual_seed(seed)
            if devices:
                state = torch.Generator(device).manual_seed(seed).get_state()
                torch.get_device_module(device).set_rng_state(state, device)
            random.seed(seed)
            np.random.seed(seed)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextmanager
def attack_modes(device: torch.device) -> Iterator[None]:
    """Gradients on, autocast and inference mode off, and cuDNN repeatable, whatever the caller had."""
    cudnn = torch.backends.cudnn
    with ExitStack() as stack, torch.inference_mode(False), torch.enable_grad():
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.callback(sys.settrace, sys.gettrace())  # pyautoattack's checks clear it
        for name, value in (("benchmark", False), ("deterministic", True)):
            stack.callback(setattr, cudnn, name, getattr(cudnn, name))
            setattr(cudnn, name, value)
        yield


@contextmanager
def exact_float32() -> Iterator[None]:
    """Turns off TF32, which a GPU uses for float32 convolutions by default."""
    backends: Any = torch.backends
    with ExitStack() as stack:
        for backend in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn):
            stack.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
            backend.fp32_precision = "ieee"
        yield


def device_of(model: nn.Module, default: torch.device) -> torch.device:
    return next((tensor.device for tensor in chain(model.parameters(), model.buffers())), default)


@contextmanager
def borrowed(model: nn.Module, device: torch.device) -> Iterator[nn.Module]:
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
