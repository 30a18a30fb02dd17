"""Fits the prices of `opl.fast.costs` to this CPU, and tells how much time the present ones lose by their choices.

OMP_NUM_THREADS=1 python benchmarks/prices.py --dtype bfloat16
"""

import argparse
import itertools
import math
import time
from collections.abc import Iterator

import torch

from opl.fast import costs, memory
from opl.fast.convolution import Convolution, operator

Timings = dict[costs.Job, dict[int, float]]  # nanoseconds, by the side of a tile

_HOPELESS = 4  # a method that is estimated to take so many times as long as the best one is not timed


def _jobs() -> Iterator[costs.Job]:
    """The convolutions of an AKOrN on 32 x 32 images."""
    sizes = (16, 1), (16, 8), (16, 64), (32, 2), (32, 16), (32, 64), (64, 4), (64, 32), (128, 2), (128, 16)
    for (channels, batch), layer, training in itertools.product(sizes, range(3), (False, True)):
        width, side = channels << layer, 32 >> layer
        maps = batch, width, side, side
        yield costs.Job(maps, width, 9 - 2 * layer, 1, 3, training)
        yield costs.Job(maps, width, 3, 1, 1, training)
        if layer < 2:
            yield costs.Job(maps, 2 * width, 3, 2, 1, training)


def _nanoseconds(job: costs.Job, side: int, dtype: torch.dtype) -> float:
    convolution = Convolution(job.maps[1], job.outputs, job.kernel_size, job.stride).train(job.training)
    convolution.tile_side = side
    x = torch.randn(job.maps).to(dtype, memory_format=torch.channels_last).requires_grad_()
    times = []
    for _ in range(3):
        if job.training:
            convolution.weight.data[0, 0, 0, 0] += 0.01  # as after an optimiser's step
        start = time.process_time_ns()
        with torch.autocast("cpu", torch.bfloat16, dtype == torch.bfloat16):
            convolve = operator(convolution, x, job.uses)
            results = [convolve(x) for _ in range(job.uses)]
        torch.autograd.grad(results, [x, convolution.weight][: 1 + job.training], results)
        times.append(time.process_time_ns() - start)
    return min(times[1:])


def measure(dtype: torch.dtype) -> Timings:
    timings, _pool = {}, memory.claim()
    for job in _jobs():
        sides = [0, *(side for side in (8, 16, 32) if side <= (job.maps[2] if job.kernel_size > 3 else 8))]
        estimates = {side: costs.estimate(job, side, dtype, costs.cpu_prices(dtype), "cpu") for side in sides}
        hopeful = [side for side in sides if estimates[side] < _HOPELESS * min(estimates.values())]
        timings[job] = {side: _nanoseconds(job, side, dtype) for side in hopeful}
    return timings


def fit(timings: Timings, dtype: torch.dtype) -> costs.Work:
    """The prices with the least squares of the relative errors."""
    rows = [
        [count / taken for count in costs.work(job, side, dtype, "cpu")]
        for job, times in timings.items()
        for side, taken in times.items()
    ]
    shares = torch.tensor(rows, dtype=torch.float64)
    scales = shares.norm(dim=0)
    prices = torch.linalg.lstsq(shares / scales, torch.ones_like(shares[:, :1])).solution[:, 0] / scales
    return costs.Work(*(float(f"{price:.2g}") for price in prices))


def loss(timings: Timings, dtype: torch.dtype, prices: costs.Work) -> str:
    """How much longer than the quickest method the chosen one takes."""
    ratios = [
        times[min(times, key=lambda side: costs.estimate(job, side, dtype, prices, "cpu"))] / min(times.values())
        for job, times in timings.items()
    ]
    return f"{math.fsum(ratios) / len(ratios) - 1:.1%} on average and {max(ratios) - 1:.0%} at worst"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    dtype = getattr(torch, parser.parse_args().dtype)
    timings = measure(dtype)
    for name, prices in (("present", costs.cpu_prices(dtype)), ("fitted", fit(timings, dtype))):
        print(f"The {name} prices lose {loss(timings, dtype, prices)}: {prices}")


if __name__ == "__main__":
    main()
