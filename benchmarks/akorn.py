"""Times AKOrN against the plain model, in turn and in one process, and prints the ratio of medians.

python benchmarks/akorn.py --channels 128 --batch 32
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from plain import PlainAKOrN
from torch import Tensor, nn

from opl import AKOrN


def input_gradient(model: nn.Module, images: Tensor) -> None:
    images = images.detach().requires_grad_()
    torch.autograd.grad(model.eval()(images)[:, 0].sum(), images)


def training_step(model: nn.Module, images: Tensor) -> None:
    model.train()(images)[:, 0].mean().backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight.sub_(1e-3 * weight.grad.sign())  # every weight changes, so nothing cached survives
    model.zero_grad()


def medians(jobs: list[Callable[[], None]], repeats: int) -> list[float]:
    """Seconds for each job, after one round to warm up."""
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(repeats + 1):
        for job, seconds in zip(jobs, times, strict=True):
            start = time.perf_counter()
            job()
            seconds.append(time.perf_counter() - start)
    return [statistics.median(seconds[1:]) for seconds in times]


def main() -> None:
    tasks = {"input-gradient": input_gradient, "training-step": training_step}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=tasks, default=list(tasks))
    parser.add_argument("--channels", type=int, nargs="+", default=[16, 64, 128])
    parser.add_argument("--oscillator-dim", type=int, nargs="+", default=[2])
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--size", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print("| task | channels | N | batch | ours, ms an image | plain | ratio |\n|---|---|---|---|---|---|---|")
    for task, channels, n, batch in itertools.product(args.tasks, args.channels, args.oscillator_dim, args.batch):
        plain = PlainAKOrN(channels, n)
        ours = AKOrN.from_reference(plain.state_dict(), oscillator_dim=n)
        images = torch.rand(batch, 3, args.size, args.size)
        fast, slow = medians([partial(tasks[task], model, images) for model in (ours, plain)], args.repeats)
        figures = f"{1000 * fast / batch:.1f} | {1000 * slow / batch:.1f} | {slow / fast:.2f}"
        print(f"| {task} | {channels} | {n} | {batch} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
