"""The modes of torch that attacks and scoring run under."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import nn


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


def uncompiled() -> AbstractContextManager[Any]:
    """A compiled model runs as plain Python in the block. There can be none unless the compiler has been imported."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
