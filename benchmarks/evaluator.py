"""Runs the audit on models with known answers, and times it against AutoAttack in the same process.

python benchmarks/evaluator.py akorn trades resnet --data DIR --models DIR
"""

import argparse
import time
from pathlib import Path
from typing import Any

import pyautoattack
import torch
from public_models import MASKS, Masked, ResNet20, trades_mnist
from torch import Tensor, nn

import neurobust
from neurobust.data import CIFAR10, MNIST
from opl import AKOrN


def audit(title: str, model: nn.Module, images: Tensor, labels: Tensor, **settings: Any) -> float:
    start = time.perf_counter()
    report = neurobust.evaluate(model, images, labels, progress=False, **settings)
    seconds = time.perf_counter() - start
    stages = ", ".join(f"{row['name']} {row['seconds']:.0f}" for row in report.record["attacks"])
    print(f"\n## {title}\n{report}\n{seconds:.0f} s ({stages})\n{report.record['probe']}", flush=True)
    return seconds


def autoattack(model: nn.Module, images: Tensor, labels: Tensor, eps: float, version: str) -> float:
    """Stock pyautoattack. Returns its seconds for each image."""
    start = time.perf_counter()
    attack = pyautoattack.AutoAttack(model, norm="Linf", eps=eps, version=version, seed=0, device=images.device)
    _, predicted = attack.run_standard_evaluation(images, labels)
    seconds = time.perf_counter() - start
    logged = (predicted == labels).float().mean()
    print(f"AutoAttack {version}, {len(labels)} images: logs {logged:.1%}, {seconds:.0f} s", flush=True)
    return seconds / len(labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=["akorn", "akorn-no-pool", "trades", "resnet"])
    parser.add_argument("--data", type=Path, default="data", help="holds MNIST and CIFAR-10, or receives them")
    parser.add_argument("--models", type=Path, required=True, help="holds the weights that docs/results.md names")
    parser.add_argument("--rand-images", type=int, default=32, help="how many images AutoAttack-rand is timed on")
    parser.add_argument("--no-pool-effort", type=float, default=1.0, help="the audit's effort in akorn-no-pool")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"

    def first(data: MNIST | CIFAR10, count: int) -> tuple[Tensor, ...]:
        assert data.contents.test is not None
        return tuple(part.to(device) for part in data.contents.test[:count])

    cifar = CIFAR10(args.data, held_out=0)
    if "akorn" in args.parts or "akorn-no-pool" in args.parts:
        net = AKOrN.from_reference(args.models / "akorn16-cifar10.pt").to(device)
        if "akorn" in args.parts:
            seconds = audit("AKOrN", net, *first(cifar, 512), unlabelled=cifar.train_split.images)
            theirs = 512 * autoattack(net, *first(cifar, args.rand_images), 8 / 255, "rand")
            print(f"audit takes {seconds / theirs:.2f} of AutoAttack-rand's time, scaled to 512 images")
        if "akorn-no-pool" in args.parts:
            audit("AKOrN, no unlabelled pool", net, *first(cifar, 512), effort=args.no_pool_effort)
    if "trades" in args.parts:
        trades, digits = trades_mnist(args.models / "trades-mnist.pt").to(device), first(MNIST(args.data), 500)
        seconds = audit("TRADES", trades, *digits, eps=0.3)
        print(f"audit takes {seconds / 500 / autoattack(trades, *digits, 0.3, 'standard'):.2f} of AutoAttack's time")
    if "resnet" in args.parts:
        resnet = ResNet20(args.models / "resnet20-cifar10.pt").to(device)
        audit("ResNet-20", resnet, *first(cifar, 500))
        for mask in MASKS:
            audit(f"ResNet-20, {mask}", Masked(resnet, mask), *first(cifar, 500))


if __name__ == "__main__":
    main()
