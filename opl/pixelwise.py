"""Runs arithmetic that treats each pixel's channels alone, in as few passes over memory as the device allows.

A kernel is a function of (pixels, C) matrices and small constants. It writes into its first arguments, and returns
its sums over the pixels, if it has any. A CPU runs it on blocks that fit the cache. A GPU compiles it for large maps.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, lru_cache, reduce
from typing import Any

import torch
from torch import Tensor

from opl import memory

Kernel = Callable[..., Any]
Matrix = tuple[tuple[int, ...], ...]

_CPU_BLOCK = 2**19  # elements
_WORTH_COMPILING = 2**20  # elements; on smaller maps, launching the kernels takes longer than their passes
_VECTOR = 16  # channels that `mix` takes at once, to fill a CPU's vector registers

compiled_devices = {"cuda"}


def run(kernel: Kernel, outputs: Sequence[Tensor], inputs: Sequence[Tensor], *constants: Any) -> Any:
    """Calls the kernel on NCHW maps. The outputs must be channels-last."""
    maps = [each.permute(0, 2, 3, 1).flatten(0, 2).contiguous().detach() for each in (*outputs, *inputs)]
    device = maps[0].device.type
    with torch.autocast(device, enabled=False):
        if device in compiled_devices and maps[0].numel() >= _WORTH_COMPILING:
            try:
                return _compiled(kernel)(*maps, *constants)
            except torch._dynamo.exc.TorchDynamoException as error:  # such as a missing compiler
                compiled_devices.discard(device)
                cause = str(error).strip().splitlines()[0]
                warnings.warn(f"AKOrN runs uncompiled and slower, as torch.compile failed: {cause}", stacklevel=1)
        if device != "cpu" or maps[0].numel() <= _CPU_BLOCK:
            return kernel(*maps, *constants)
        pixels = max(_CPU_BLOCK // maps[0].shape[1], 1)
        sums = [kernel(*block, *constants) for block in zip(*(each.split(pixels) for each in maps), strict=True)]
        return None if sums[0] is None else torch.stack(sums).sum(0)


def maps_like(x: Tensor, channels: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """An uninitialised output for `run`."""
    return memory.empty((len(x), channels or x.shape[1], *x.shape[2:]), x, memory.CHANNELS_LAST, dtype)


def mix(x: Tensor, matrix: Tensor) -> Tensor:
    """Multiplies each run of `len(matrix)` consecutive channels by the matrix."""
    if torch.compiler.is_compiling():
        runs = x.unflatten(1, (-1, len(matrix), 1))
        return reduce(torch.add, [runs[:, :, row] * matrix[row] for row in range(len(matrix))]).flatten(1)
    wide = _repeated(matrix, x.shape[1])
    return (x.reshape(-1, len(wide)) @ wide).view(len(x), x.shape[1] // len(matrix) * matrix.shape[1])


@lru_cache(maxsize=256)
def constant(rows: Matrix, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A matrix for `mix`."""
    with torch.inference_mode(False):
        return torch.tensor(rows, dtype=dtype, device=device)


@lru_cache(maxsize=256)
def _repeated(matrix: Tensor, channels: int) -> Tensor:
    runs = channels // len(matrix)
    return torch.block_diag(*[matrix] * max(n for n in range(1, max(_VECTOR // len(matrix), 1) + 1) if runs % n == 0))


@cache
def _compiled(kernel: Kernel) -> Kernel:
    # Each precision, mode and N is a variant, and past the default limit of 8 the kernel would run uncompiled.
    return torch._dynamo.config.patch(recompile_limit=64)(torch.compile(kernel))
