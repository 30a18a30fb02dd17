"""Times PCnet's solver against explicit Euler at h = 0.02, in turn and in one process, and checks its gradient.

python benchmarks/pcnet_solver.py pcnet-mnist --data DIR [--record results/pcnet/solver.json]
"""

import argparse
import copy
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from measuring import Job, compare
from torch import Tensor
from twins import explicit_euler

import neurobust
from neurobust.data import CIFAR10, MNIST
from neurobust.report.tables import as_text
from pcdefense import PCnet


def job(solver: Callable[[Tensor], Tensor], images: Tensor, with_gradient: bool) -> Job:
    inputs = images.detach().requires_grad_(with_gradient)
    return lambda: torch.autograd.grad(solver(inputs).sum(), inputs) if with_gradient else solver(inputs)


def gradient_error(net: PCnet, images: Tensor, step: float = 1e-6) -> float:
    """The largest relative error against central differences, along a random direction for each image, in float64."""
    net, images = copy.deepcopy(net).double(), images.double().requires_grad_()
    direction, weights = torch.randn(2, *images.shape, dtype=images.dtype, device=images.device)

    def value(x: Tensor) -> Tensor:
        return (net.purify(x) * weights).sum((1, 2, 3))

    exact = (torch.autograd.grad(value(images).sum(), images)[0] * direction).sum((1, 2, 3))
    with torch.no_grad():
        numerical = (value(images + step * direction) - value(images - step * direction)) / (2 * step)
    return ((exact - numerical) / numerical).abs().max().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", help="pcnet-mnist, or one from fit -c pc/mnist or pc/cifar10")
    parser.add_argument("--data", default="data")
    parser.add_argument("--batch", type=int, nargs="+", default=[256, 16, 1])
    parser.add_argument("--gradient-batch", type=int, nargs="*", default=[16], help="Euler needs 30 MB an image")
    parser.add_argument("--patience", type=float, default=8, help="seconds for which each job is repeated")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--record", type=Path, help="a JSON file to write the figures to")
    args = parser.parse_args()
    torch.manual_seed(0)
    net = neurobust.load(args.checkpoint).network.to(args.device)
    test = (MNIST if net.image_shape[0] == 1 else CIFAR10)(args.data).test_split
    solvers = {"ours": net.purify, "plain": partial(explicit_euler, net)}
    rows = []
    for task, batches in (("purify", args.batch), ("purify, with the input gradient", args.gradient_batch)):
        for batch in batches:
            images = test[:batch][0].to(args.device)
            jobs = {name: partial(job, solver, images, task != "purify") for name, solver in solvers.items()}
            fast, slow = (each.seconds for each in compare(jobs, images.device, args.patience).values())
            difference = (net.purify(images) - explicit_euler(net, images)).abs().max()
            times = {"ours, ms": 1000 * fast / batch, "Euler, ms": 1000 * slow / batch, "ratio": slow / fast}
            figures = times | {"difference": difference.item()}
            rows.append({"task": task, "batch": batch} | {key: float(f"{each:.3g}") for key, each in figures.items()})
    error = gradient_error(net, test[:16][0].to(args.device))
    print(f"{as_text(rows)}\n\nTimes are for one image. Gradient against central differences: {error:.1e}")
    if args.record:
        machine = {"device": args.device, "threads": torch.get_num_threads(), "torch": torch.__version__}
        record = machine | {"rows": rows, "gradient_error": error}
        args.record.parent.mkdir(parents=True, exist_ok=True)
        args.record.write_text(f"{json.dumps(record, indent=1)}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
