"""Runs arithmetic that treats each pixel's channels alone, in as few passes over memory as the device allows.

A kernel is a function of (pixels, C) matrices and small constants. It writes into its first arguments, and returns
its sums over the pixels, if it has any. A CPU runs it on blocks that fit the cache. A GPU compiles it for large maps.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from neurobust.runtime.products import multiply
from opl.fast import memory

Kernel = Callable[..., Any]
Matrix = tuple[tuple[int, ...], ...]

_CPU_BLOCK = 2**19  # elements
_WORTH_COMPILING = 2**20  # elements; on smaller maps, launching the kernels takes longer than their passes
_VECTOR = 16  # channels that `mix` takes at once, to fill a CPU's vector registers

compiled_devices = {"cuda"}


def run(kernel: Kernel, outputs: Sequence[Tensor], inputs: Sequence[Tensor], *constants: Any) -> Any:
    """Calls the kernel on NCHW maps. The outputs must be channels-last."""
    maps = [each.permute(0, 2, 3, 1).reshape(-1, each.shape[1]) for each in (*outputs, *inputs)]
    device, size = maps[0].device.type, maps[0].numel()
    if device in compiled_devices and size >= _WORTH_COMPILING:
        try:
            return _run_compiled(kernel, maps, constants)
        except torch._dynamo.exc.TorchDynamoException as error:  # such as a missing compiler
            compiled_devices.discard(device)
            cause = str(error).strip().splitlines()[0]
            warnings.warn(f"AKOrN runs uncompiled and slower, as torch.compile failed: {cause}", stacklevel=1)
    if device != "cpu" or size <= _CPU_BLOCK:
        return kernel(*maps, *constants)
    pixels = max(_CPU_BLOCK // max(each.shape[1] for each in maps), 1)
    sums = [kernel(*block, *constants) for block in zip(*(each.split(pixels) for each in maps), strict=True)]
    return None if sums[0] is None else torch.stack(sums).sum(0)


def in_cache(*maps: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """The same few images of each tensor at a time, as many as fit a CPU's cache."""
    images = max(_CPU_BLOCK // maps[0][0].numel(), 1)
    return zip(*(each.split(images) for each in maps), strict=True)


def maps_like(x: Tensor, channels: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """An uninitialised output for `run`."""
    return memory.empty((len(x), channels or x.shape[1], *x.shape[2:]), x, memory.CHANNELS_LAST, dtype)


def mix(x: Tensor, matrix: Tensor) -> Tensor:
    """Multiplies each run of `len(matrix)` consecutive channels by the matrix."""
    (pixels, channels), (rows, columns) = x.shape, matrix.shape
    if torch.compiler.is_compiling() or not x.is_cpu:  # a GPU's mm may round to TF32
        return (x.unflatten(1, (-1, rows, 1)) * matrix).sum(2).flatten(1)
    wide, out = _repeated(matrix, channels), x.new_empty(pixels, channels // rows * columns)
    multiply(x.reshape(-1, wide.shape[0]), wide, out.view(-1, wide.shape[1]))
    return out


@lru_cache(maxsize=256)
def constant(rows: Matrix, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A matrix for `mix`."""
    with torch.inference_mode(False):
        return torch.tensor(rows, dtype=dtype, device=device)


@lru_cache(maxsize=256)
def _repeated(matrix: Tensor, channels: int) -> Tensor:
    runs = channels // len(matrix)
    return torch.block_diag(*[matrix] * max(n for n in range(1, max(_VECTOR // len(matrix), 1) + 1) if runs % n == 0))


_compiled = cache(torch.compile)


def _run_compiled(kernel: Kernel, maps: Sequence[Tensor], constants: Sequence[Any]) -> Any:
    """One compilation serves every layer and batch. The matrices keep fixed shapes, so that `mix` unrolls."""
    arguments = [each.contiguous().detach() if isinstance(each, Tensor) else each for each in (*maps, *constants)]
    for place, each in enumerate(arguments):
        if isinstance(each, Tensor):
            fixed = place >= len(maps) and each.ndim == 2
            (torch._dynamo.mark_static if fixed else torch._dynamo.maybe_mark_dynamic)(each, list(range(each.ndim)))
    with torch._dynamo.config.patch(recompile_limit=64):  # past the default of 8 variants, it would run uncompiled
        return _compiled(kernel)(*arguments)
