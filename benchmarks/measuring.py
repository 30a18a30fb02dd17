"""Times rival jobs in turn, and finds the memory that each needs."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch

from opl.fast import memory

Job = Callable[[], object]

_MOST_RUNS = 6


class Measured(NamedTuple):
    """The median seconds of a job, and the most bytes that building and running it held."""

    seconds: float
    peak: int


def compare(rivals: Mapping[str, Callable[[], Job]], device: torch.device, patience: float) -> dict[str, Measured]:
    """Builds each job and repeats it, in turn with the others, until it has taken `patience` seconds.

    The first run counts only if there is no second. On a GPU, where a first run compiles or tunes kernels, only a very
    long plain job goes without.
    """
    jobs, peaks, times = {}, {}, {}
    for name, build in rivals.items():
        memory._claimed.clear()  # a new pool, so that no job gets pages that an earlier one has paid for
        _pool = memory.claim()
        before = _reset_peak(device)
        jobs[name] = build()
        times[name] = [_seconds(jobs[name], device)]
        warming = device.type == "cuda" and (name != "plain" or times[name][0] < 30)
        if warming or times[name][0] < patience:
            times[name].append(_seconds(jobs[name], device))
        peaks[name] = _peak(device) - before
    for _ in range(2, _MOST_RUNS):
        for name, job in jobs.items():
            if sum(times[name]) < patience:
                times[name].append(_seconds(job, device))
    return {name: Measured(statistics.median(times[name][1:] or times[name]), peaks[name]) for name in jobs}


def _seconds(job: Job, device: torch.device) -> float:
    start = time.perf_counter()
    job()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start


def _reset_peak(device: torch.device) -> int:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    return _peak(device)


def _peak(device: torch.device) -> int:
    """On a CPU, the resident memory of the process, which only Linux with glibc lets one reset."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
