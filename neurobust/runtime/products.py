"""Matrix products at the full rate of the CPU, and what kind of CPU it is."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor

_WORTH_ONEDNN = 2**21  # multiply-adds; a call to oneDNN costs as much as it saves on fewer

_switch = threading.RLock()


def has_avx512() -> bool:
    """Whether torch uses AVX-512 here, which `ATEN_CPU_CAPABILITY` can forbid."""
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


@cache
def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether the CPU has instructions for products in this half precision. Emulating them is slower than float32."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_bf16_supported() and not emulated


def multiply(left: Tensor, right: Tensor, out: Tensor | None = None) -> Tensor:
    """The product of two matrices, or of two stacks of them, in their own precision even under autocast.

    oneDNN copies an operand that is neither contiguous nor the transpose of a contiguous one.
    """
    out = left.new_empty(*left.shape[:-1], right.shape[-1]) if out is None else out
    with at_full_rate(left, left.numel() * right.shape[-1]):
        return (torch.bmm if left.ndim == 3 else torch.mm)(left, right, out=out)


def at_full_rate(like: Tensor, multiply_adds: int) -> AbstractContextManager[None]:
    """Gives the block's products, of such tensors and about this size, to the library that is quickest at them."""
    large = multiply_adds >= _WORTH_ONEDNN and like.is_cpu and like.dtype == torch.float32
    return _through_onednn() if large and _onednn_is_faster_and_exact() else nullcontext()


@contextmanager
def _through_onednn() -> Iterator[None]:
    """torch gives oneDNN a float32 product only if it may round to bfloat16, which oneDNN does only with AMX."""
    settings: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    with _switch:  # the setting is the whole process's
        earlier, settings.fp32_precision = settings.fp32_precision, "bf16"
        try:
            yield
        finally:
            settings.fp32_precision = earlier


@cache
def _onednn_is_faster_and_exact() -> bool:
    """MKL, torch's default, leaves AVX-512 unused on AMD's CPUs. Those have bfloat16 instructions and no AMX."""
    if not (has_avx512() and cpu_multiplies(torch.bfloat16)) or torch.cpu._is_amx_tile_supported():
        return False
    identity = torch.eye(128, dtype=torch.float32, device="cpu")
    every_bit = torch.full_like(identity, 1 + 2**-23)
    with _through_onednn():
        return torch.equal(torch.mm(every_bit, identity, out=torch.empty_like(identity)), every_bit)
