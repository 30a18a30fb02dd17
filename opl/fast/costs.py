"""Chooses between the direct convolution and planes, by estimating the time of each."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from neurobust.runtime.products import has_avx512
from opl.fast.planes import groups_at_once, images_at_once
from opl.fast.schemes import Tiling

_SIDES = (8, 16, 32)
_MAX_SPECTRUM = 2**26  # elements; a larger one costs more memory than the time it saves is worth
_STRIDED = 1.6  # how much longer a direct product takes at stride 2
_NARROWEST = 16  # channels; a narrower matrix product takes as long


class Job(NamedTuple):
    """`uses` convolutions of (B, C, H, W) maps with one kernel, and their gradients."""

    maps: Sequence[int]
    outputs: int
    kernel_size: int
    stride: int
    uses: int
    training: bool

    def tiling(self, side: int, dtype: torch.dtype) -> Tiling:
        return Tiling.of(self.kernel_size, self.stride, (self.maps[2], self.maps[3]), side, dtype.itemsize == 2)


class Work(NamedTuple):
    """What a convolution needs, or the nanoseconds that one of each takes."""

    direct_products: float = 0
    direct_weights: float = 0
    products: float = 0
    plane_elements: float = 0
    spectrum_elements: float = 0
    calls: float = 0
    direct_elements: float = 0


# `benchmarks/prices.py` fits a CPU's. A GPU's follow from an H100's rating, and cuDNN's in half from an H200's timings.
# Zen 5's price of a direct product is that of the wide layers. The fit has few of those, and makes it a fifth too low.
_AVX2 = Work(0.0114, 2, 0.0084, 0.94, 0.2, 26_000)  # two Zen 3 cores
_AVX512 = Work(0.0076, 0.75, 0.01, 0.44, 0.19, 10_000, 0.27)  # one Zen 5 core
_CPU_HALF = Work(0.0044, 0.69, 0.0061, 0.15, 0.12, 15_000, 0.1)  # the same, in bfloat16
_GPU_HALF = Work(5e-6, 1e-3, 5e-6, 4e-3, 1e-3, 10_000)
_GPU_HALF_7 = _GPU_HALF._replace(direct_products=28e-6)  # cuDNN has no quick gradient for a 7 x 7 kernel
_GPU_FULL = Work(5e-5, 2e-3, 5e-5, 8e-3, 2e-3, 10_000)
_GPU_TF32 = _GPU_FULL._replace(direct_products=8e-6)  # by default cuDNN may use TF32, and bmm may not


def cpu_prices(dtype: torch.dtype) -> Work:
    """They follow from the CPU's instructions alone, so that every process on a machine chooses alike."""
    return _CPU_HALF if dtype.itemsize == 2 else _AVX512 if has_avx512() else _AVX2


def best_side(job: Job, dtype: torch.dtype, device: str) -> int:
    """The quickest side of a tile, or 0 for the direct method."""
    if device == "cpu":
        return _cheapest(job, dtype, cpu_prices(dtype), device)
    if job.kernel_size == 3:
        return 0  # cuDNN has its own Winograd
    backends: Any = torch.backends
    tf32 = dtype == torch.float32 and backends.cudnn.conv.fp32_precision == "tf32"
    half = _GPU_HALF_7 if job.kernel_size == 7 and job.training else _GPU_HALF
    return _cheapest(job, dtype, half if dtype.itemsize == 2 else _GPU_TF32 if tf32 else _GPU_FULL, device)


@lru_cache(maxsize=1024)
def _cheapest(job: Job, dtype: torch.dtype, prices: Work, device: str) -> int:
    return min((0, *_SIDES), key=lambda side: estimate(job, side, dtype, prices, device)) if job.maps[0] else 0


def estimate(job: Job, side: int, dtype: torch.dtype, prices: Work, device: str) -> float:
    """The nanoseconds of its `work`."""
    return sum(count * price for count, price in zip(work(job, side, dtype, device), prices, strict=True))


def work(job: Job, side: int, dtype: torch.dtype, device: str) -> Work:
    """What the job takes with tiles of this side, or with 0 by the direct method."""
    (batch, inputs, height, width), outputs = job.maps, job.outputs
    size, passes = (math.ceil(height / job.stride), math.ceil(width / job.stride)), job.uses * (2 + job.training)
    if not side:
        weights = inputs * outputs * job.kernel_size**2
        slower = _STRIDED if job.stride > 1 else 1
        return Work(
            direct_products=slower * passes * batch * math.prod(size) * weights,
            direct_weights=passes * weights,
            calls=passes * 4,
            direct_elements=passes * batch * (inputs * height * width + outputs * math.prod(size)),
        )
    tiling = job.tiling(side, dtype)
    groups, each = tiling.planes
    spectrum, tiles = groups * each * inputs * outputs, batch * math.prod(tiling.counts(size))
    if spectrum > _MAX_SPECTRUM:
        return Work(products=math.inf)

    def transform(channels: int, rows: int, columns: int) -> int:
        per_channel = each * rows * columns if groups == 1 else 2 * groups * columns * (rows + each)
        return max(channels, _NARROWEST) * per_channel

    products = tiles * (spectrum + transform(inputs, *tiling.windows.size) + transform(outputs, *tiling.tile))
    chunks = math.ceil(batch / images_at_once(tiling, batch, size, max(inputs, outputs))) if device == "cpu" else 1
    blocks = groups // groups_at_once(tiling, tiles // chunks, max(inputs, outputs), device == "cpu")
    # In training the spectrum and its gradient are written and transformed. A GPU makes the spectrum for every pass.
    remade = 4 * job.uses + 2 if job.training else 0 if device == "cpu" else 2
    return Work(
        products=passes * products,
        plane_elements=passes * tiles * groups * each * (max(inputs, _NARROWEST) + max(outputs, _NARROWEST)),
        spectrum_elements=(passes * chunks + remade) * spectrum,
        calls=passes * chunks * (4 * blocks + 8),
    )
