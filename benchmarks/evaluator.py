"""Runs the audit, at its defaults and with no hints, on models with known answers.

python benchmarks/evaluator.py --data DIR --models DIR [PART[:MODEL] ...]

Each part writes its rows to results/audit/PART.json. Times that are compared come from one process, in turn. The part
`minimal` needs foolbox.
"""

import argparse
import itertools
import json
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyautoattack
import torch
import zoo
from torch import Tensor, nn
from twins import PlainAKOrN

import neurobust
from neurobust.attacks import Target, Threat
from neurobust.data import CIFAR10, MNIST
from neurobust.inspection.frozen import Function
from neurobust.storage.state_dicts import StateDict
from opl import AKOrN

Row = dict[str, Any]
Rows = Iterator[tuple[str, Callable[[], Row]]]
RECORDS = Path(__file__).parents[1] / "results" / "audit"
IN_L2 = {"cnn-a-mnist": 1.5, "cnn-a-cifar10": 0.5}
IN_L1 = {"trades-mnist": 10.0, "adversarial-resnet-cifar10": 12.0}
PEERS = {"linf": ["LInfFMNAttack"], "l2": ["L2FMNAttack", "DDNAttack"], "l1": ["L1FMNAttack"]}
PUBLISHED_IMAGES = {"binary-mnist": 100, "soap-cifar10": 40, "abs-mnist": 100}


def timed[T](run: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    return run(), round(time.perf_counter() - start, 2)


class Bench:
    """Each public method is a part. It yields the name of each row, and a function that measures it."""

    def __init__(self, data: Path, models: Path) -> None:
        self.data, self.models = {"mnist": MNIST(data), "cifar10": CIFAR10(data)}, models
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        warm = nn.Sequential(nn.Flatten(), nn.Linear(4, 2))  # so that no row pays for imports
        neurobust.evaluate(warm, torch.rand(2, 1, 2, 2), torch.tensor([0, 1]), progress=False)

    def _test(self, data: str, which: slice | list[int]) -> tuple[Tensor, ...]:
        return tuple(part.to(self.device) for part in self.data[data].test_split[which])

    def _audit(self, model: nn.Module, images: Tensor, labels: Tensor, **settings: Any) -> Row:
        report, seconds = timed(lambda: neurobust.evaluate(model, images, labels, progress=False, **settings))
        print(report, flush=True)
        return {
            "images": len(labels),
            "threat": report.typed.threat.text,
            "clean": report.clean_accuracy,
            "audit": report.record["accuracy"]["expected"]["robust"],
            "seconds": seconds,
            "passes": report.typed.cost.forward + report.typed.cost.backward,
            "threads": torch.get_num_threads(),
            "findings": [finding.kind for finding in report.findings],
        }

    def _case(self, case: Any, which: slice | list[int], **settings: Any) -> tuple[nn.Module, Row]:
        model = case.build(self.models).to(self.device)
        return model, self._audit(model, *self._test(case.data, which), norm=case.norm, eps=case.eps, **settings)

    def _beside_autoattack(self, case: zoo.Case, count: int) -> Row:
        (model, row), (images, labels) = self._case(case, slice(count)), self._test(case.data, slice(count))
        theirs = pyautoattack.AutoAttack(model, norm=case.norm.capitalize(), eps=case.eps, seed=0, device=self.device)
        (_, predicted), seconds = timed(lambda: theirs.run_standard_evaluation(images, labels))
        return row | {"autoattack": (predicted == labels).double().mean().item(), "autoattack_seconds": seconds}

    def honest(self) -> Rows:
        """Beside stock standard AutoAttack, on 200 images."""
        cases = {name: case for name, case in zoo.HONEST.items() if name != "resnet20-cifar10"}  # it is undefended
        cases |= {f"{name}, L2": replace(cases[name], norm="l2", eps=eps) for name, eps in IN_L2.items()}
        for name, case in cases.items():
            yield name, lambda case=case: self._beside_autoattack(case, 200)

    def l1(self) -> Rows:
        """Beside AutoAttack's standard suite for L1, on 50 images."""
        for name, eps in IN_L1.items():
            yield name, partial(self._beside_autoattack, replace(zoo.HONEST[name], norm="l1", eps=eps), 50)

    def minimal(self) -> Rows:
        """Beside foolbox's attacks at their defaults, on 200 images. An image that is wrong already counts as 0."""
        import foolbox

        def measure(case: zoo.Case, norm: str) -> Row:
            model, (images, labels) = case.build(self.models).to(self.device), self._test(case.data, slice(200))
            report, seconds = timed(lambda: neurobust.evaluate(model, images, labels, "minimal", norm, progress=False))
            cost, size = report.typed.cost, Threat.parse(norm, None).norm.size
            found = {"minimal": (report.median_least_change, cost.forward + cost.backward, seconds)}
            for name in PEERS[norm]:
                counted = Target.of(model.requires_grad_(False), images, len(images))
                counted.passes.clear()
                peer = foolbox.PyTorchModel(Function(counted).eval(), (0, 1), self.device)
                (points, _, fooled), seconds = timed(
                    partial(getattr(foolbox.attacks, name)(), peer, images, labels, epsilons=None)
                )
                sizes = size(points - images).where(fooled, torch.inf) * (model(images).argmax(1) == labels)
                found[name] = float(np.median(sizes.nan_to_num(0, torch.inf).cpu())), counted.passes.total(), seconds
            return {
                name: {
                    "median": median if median < torch.inf else None,
                    "passes": passes / len(images),
                    "seconds": seconds,
                }
                for name, (median, passes, seconds) in found.items()
            }

        for name, norm in itertools.product(IN_L1, PEERS):
            yield f"{name}, {norm.capitalize()}", partial(measure, zoo.HONEST[name], norm)

    def least(self) -> Rows:
        """Test image 8 on Wong and Kolter's net, whose least change in Linf a MIP solver puts at 0.0940014."""
        model = zoo.HONEST["wong-kolter-mnist"].build(self.models).to(self.device)
        yield (
            "wong-kolter-mnist",
            lambda: {"distance": neurobust.evaluate(model, *self._test("mnist", [8]), "minimal").median_least_change},
        )

    def exact(self) -> Rows:
        """Wong and Kolter's net on all test images, where a MIP solver leaves exactly 95.62%."""
        yield "wong-kolter-mnist", lambda: self._case(zoo.HONEST["wong-kolter-mnist"], slice(None))[1]

    def hard(self) -> Rows:
        """Images that a MIP solver breaks, and gradient attacks seldom do."""
        for name, indices in zoo.HARD_IMAGES.items():
            for effort in (1, 10):
                yield (
                    f"{name}, effort {effort}",
                    lambda a=(zoo.HONEST[name], indices), e=effort: self._case(*a, effort=e)[1],
                )

    def _defended(self, defence: Any) -> Row:
        (model, row), (images, labels) = self._case(defence, slice(100)), self._test(defence.data, slice(100))
        for key, attack in (("pgd", zoo.plain_pgd), ("by_hand", defence.attack)):
            torch.manual_seed(0)
            random.seed(0)
            row[key] = zoo.expected_accuracy(model, attack(model, images, labels, defence.eps), labels)
        return row | {"cause": defence.cause}

    def defences(self) -> Rows:
        """Beside plain PGD and an attack written for each, on 100 images."""
        for name, defence in zoo.DEFENCES.items():
            yield name, lambda defence=defence: self._defended(defence)

    def held_out(self) -> Rows:
        """The same for defences that were written without sight of the rules."""
        for name, defence in zoo.HELD_OUT.items():
            yield name, lambda defence=defence: self._defended(defence)

    def unseen(self) -> Rows:
        """The same for a second set of such defences."""
        for name, defence in zoo.UNSEEN.items():
            yield name, lambda defence=defence: self._defended(defence)

    def published(self) -> Rows:
        """Other people's defences, with their weights."""
        for name, count in PUBLISHED_IMAGES.items():
            yield name, lambda a=(zoo.PUBLISHED[name], slice(count)): self._case(*a)[1]

    def akorn(self) -> Rows:
        """Two AKOrNs: one in our class, which gives hints, and one also in the plain twin, which gives none."""

        def measure(file: str, count: int, plain: bool = False) -> Row:
            net = PlainAKOrN(16) if plain else AKOrN.from_reference(self.models / file)
            if plain:
                net.load_state_dict(StateDict.read(self.models / file).tensors)
            pool = self.data["cifar10"].pool()
            return self._audit(net.eval().to(self.device), *self._test("cifar10", slice(count)), unlabelled=pool)

        yield "akorn16-chaotic", lambda: measure("akorn16-chaotic.pt", 128)
        yield "akorn16-chaotic, plain twin", lambda: measure("akorn16-chaotic.pt", 128, plain=True)
        yield "akorn16-cifar10", lambda: measure("akorn16-cifar10.pt", 512)


def main() -> None:
    parts = [name for name in vars(Bench) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=parts, help=f"of {', '.join(parts)}; the default is all")
    parser.add_argument("--data", type=Path, default="data", help="holds MNIST and CIFAR-10, or receives them")
    parser.add_argument("--models", type=Path, required=True, help="holds the weights that the docs name")
    parser.add_argument("--out", type=Path, default=RECORDS)
    args = parser.parse_args()
    bench = Bench(args.data, args.models)
    args.out.mkdir(parents=True, exist_ok=True)
    for part, _, only in (each.partition(":") for each in args.parts):
        if part not in parts:
            parser.error(f"{part} is none of {', '.join(parts)}")
        path, rows = args.out / f"{part}.json", dict(getattr(bench, part)())
        for name in [name for name in rows if name.startswith(only)]:
            row = rows[name]()
            print(f"## {name}: {row}\n", flush=True)
            known = (json.loads(path.read_bytes()) if path.exists() else {}) | {name: row}
            path.write_text(json.dumps({key: known[key] for key in rows if key in known}, indent=1), encoding="utf-8")


if __name__ == "__main__":
    main()
