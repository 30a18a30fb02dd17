"""The modes of torch that attacks and scoring run under."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from itertools import chain
from typing import Any

import torch
from torch import nn

_STEPS_BETWEEN_WAITS = 8


@contextmanager
def attack_modes(device: torch.device) -> Iterator[None]:
    """Gradients on, autocast and inference mode off, and cuDNN repeatable, whatever the caller had."""
    with ExitStack() as stack, torch.inference_mode(False), torch.enable_grad(), repeatable_cudnn():
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.callback(sys.settrace, sys.gettrace())  # pyautoattack's checks clear it
        yield


@contextmanager
def repeatable_cudnn() -> Iterator[None]:
    """cuDNN chooses its kernels by rule and not by timing, and only those that add in a fixed order."""
    cudnn = torch.backends.cudnn
    with ExitStack() as stack:
        for name, value in (("benchmark", False), ("deterministic", True)):
            stack.callback(setattr, cudnn, name, getattr(cudnn, name))
            setattr(cudnn, name, value)
        yield


@contextmanager
def exact_float32() -> Iterator[None]:
    """Turns off TF32, which a GPU uses for float32 convolutions by default."""
    backends: Any = torch.backends
    parts = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    earlier = [part.fp32_precision for part in parts]
    backends.cudnn.allow_tf32 = False  # `cudnn.flags`, in a model, fails if this older switch disagrees with the newer
    for part in parts:
        part.fp32_precision = "ieee"
    try:
        yield
    finally:
        backends.cudnn.allow_tf32 = earlier[1] == "tf32"
        for part, precision in zip(parts, earlier, strict=True):
            part.fp32_precision = precision


def device_of(model: nn.Module, default: torch.device) -> torch.device:
    return next((tensor.device for tensor in chain(model.parameters(), model.buffers())), default)


def uncompiled() -> AbstractContextManager[Any]:
    """A compiled model runs as plain Python in the block. There can be none unless the compiler has been imported."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def has_bfloat16(device: torch.device) -> bool:
    """Whether it has instructions for that type."""
    if device.type == "cpu":
        return torch.cpu._is_avx512_bf16_supported()
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def bfloat16_where_fast(device: torch.device) -> AbstractContextManager[Any]:
    """Autocast on a device that has the instructions for it. Its cache would outlive an optimiser's step here."""
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False) if has_bfloat16(device) else nullcontext()


def worth_a_look(step: int, device: torch.device) -> bool:
    """Whether a loop should read its results at this step. To read from a GPU, the host must wait for it."""
    return device.type == "cpu" or step % _STEPS_BETWEEN_WAITS == 0
