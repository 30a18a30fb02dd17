"""Tests and measures neurobust on one CUDA GPU, in steps that are each meant to take under ten minutes.

python benchmarks/gpu.py --data DIR [--minutes 60] [--steps 1] [PART ...]

It needs the `dev` extra, torchattacks, and CIFAR-10 in DIR. The same command goes on where it stopped.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import chain, islice
from pathlib import Path
from time import perf_counter
from typing import Any
from unittest.mock import patch

import pyautoattack
import speed
import torch
import waits
from bundle import bundle
from evaluator import Bench, timed
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback

import neurobust
from neurobust.assets import MNIST_SAMPLE
from neurobust.cli import steps
from neurobust.data import CIFAR10, Npz
from neurobust.storage.files import replacing
from opl import AKOrN, AKOrNClassifier
from opl.paper import TABLES

ROOT = Path(__file__).parents[1]
PARTS = ("tests", "waits", "speed", "epoch", "audit", "recipe")
Plan = Iterator[tuple[str, Callable[[], object]]]

_VIEWS = ("finetuning_views", "pretraining_views")
_TRAINING = ("finetuning", "pretraining")
_BATCHES, _PAPERS_EPOCHS = 48_000 // 512, 400
_BETWEEN_EPOCHS = 2  # seconds allowed for validating and saving, in both stages together


@dataclass(frozen=True)
class Size:
    """What a rehearsal shrinks. The texts are further arguments: of speed.py, of each fit, and of each validation."""

    tests: str = "tests"
    tasks: Sequence[str] = ("gradient", *_TRAINING, "attack")
    channels: Sequence[int] = (64, 128)  # the recipe takes the first
    speed: str = "--batch training"
    epoch: tuple[int, int] = (50_000, 512)  # images, and those of a batch
    images: int = 1024
    eps: float | None = None
    fit: str = ""
    akorn: str = ""
    resnet: str = ""
    validate: str = ""
    protocol: str = ""


TINY = Size(
    tests="tests/pcdefense/test_pcnet.py",
    tasks=("gradient", *_TRAINING),
    channels=(2,),
    speed="--batch 2 --patience 0",
    epoch=(4, 2),
    images=2,
    eps=0.5,
    fit="--data.train_images 8 --data.held_out 4 --data.batch_size 4 --trainer.max_epochs 1",
    akorn="--model.network.layers 1 --model.network.steps 1",
    resnet="--model.network.channels 2 --robustness.every_n_epochs 0 --monitor val/accuracy",
    validate="--trainer.limit_val_batches 1 --robustness.draws 2 --robustness.effort 0.01",
    protocol='--robustness.attacks {"rand":{"class_path":"AutoAttack","init_args":{"version":"rand","draws":1}}}',
)


class Session:
    """Each part yields the steps that have not finished: a title, and a function that takes the step."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.size, self.out = options, TINY if options.tiny else Size(), options.out
        self.data = ["--data.root", str(options.data.resolve())]
        self.fit = ["--trainer.accelerator", "cuda", "--trainer.devices", "1", *self.size.fit.split()]

    def _read(self, part: str) -> dict[str, Any]:
        return json.loads(path.read_bytes()) if (path := self.out / f"{part}.json").exists() else {}

    def _write(self, name: str, content: Any) -> None:
        with replacing(self.out / f"{name}.json") as file:
            file.write(json.dumps(content, indent=1).encode())

    def _row(self, part: str, name: str, measure: Callable[[], Any]) -> Plan:
        if name not in self._read(part):
            yield f"{part}: {name}", lambda: self._write(part, self._read(part) | {name: measure()})

    def claim(self) -> None:
        """Records of two machines, or of a rehearsal, never share a folder."""
        gpu = getattr(torch.cuda.get_device_properties(0), "name", "unnamed")
        machine = {"GPU": gpu, "torch": str(torch.__version__), "rehearsal": self.options.tiny}
        if self._read("machine") not in ({}, machine):
            sys.exit(f"{self.out} holds the records of {self._read('machine')}. Give another --out.")
        self._write("machine", machine)

    def tests(self) -> Plan:
        def run() -> str:
            words = [sys.executable, "-m", "pytest", "-q", "-k", "cuda", self.size.tests]
            done = subprocess.run(words, cwd=ROOT, stdout=subprocess.PIPE, check=False)
            print(output := done.stdout.decode(errors="replace").strip())
            if done.returncode:
                sys.exit("The CUDA tests failed. To go on without them, name the other parts.")
            return output.splitlines()[-1]

        yield from self._row("tests", self.size.tests, run)

    def waits(self) -> Plan:
        yield from self._row("waits", "per step", lambda: {kind: waits.count(kind) for kind in waits.KINDS})

    def speed(self) -> Plan:
        yield from self._timings(self.size.tasks, self.size.channels)

    def _timings(self, tasks: Sequence[str], widths: Sequence[int]) -> Plan:
        def measure(words: str) -> list[dict[str, Any]]:
            # A rehearsal measures nothing, and a simulated GPU has no allocator to ask.
            peaks = patch("torch.cuda.reset_peak_memory_stats") if self.options.tiny else nullcontext()
            with peaks:
                return list(speed.rows(f"--device cuda --oscillator-dim 2 {self.size.speed} {words}".split()))

        yield from self._row("speed", "views", partial(measure, f"--tasks {' '.join(_VIEWS)}"))
        for task, width in ((task, width) for task in tasks for width in widths):
            yield from self._row("speed", f"{task}, {width}", partial(measure, f"--tasks {task} --channels {width}"))

    def epoch(self) -> Plan:
        """The second epoch of the paper's fine-tuning, with its loading and augmentation."""

        def measure(width: int) -> float:
            ends: list[float] = []
            clock = LambdaCallback(
                on_train_epoch_end=lambda *_: (torch.cuda.synchronize(), ends.append(perf_counter()))
            )
            model, (images, batch) = AKOrNClassifier(AKOrN(width)), self.size.epoch
            quiet = dict.fromkeys(
                ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
            )
            settings = {"precision": model.default_precision("cuda"), "max_epochs": 2, "callbacks": [clock]}
            Trainer(accelerator="cuda", devices=1, **settings, **quiet).fit(
                model, CIFAR10(self.options.data, batch, 0, images)
            )
            return round(ends[1] - ends[0], 2)

        for width in self.size.channels:
            yield from self._row("epoch", str(width), partial(measure, width))

    def audit(self) -> Plan:
        """Beside stock standard AutoAttack: a bundled CNN, a ResNet that is trained here, and any published models."""
        bench = Bench(self.options.data, self.options.models)

        def measure(checkpoint: str | Path, split: Any, eps: float) -> dict[str, Any]:
            model, eps = neurobust.load(checkpoint).cuda(), self.size.eps or eps
            images, labels = (part.cuda() for part in split[: self.size.images])
            row = bench._audit(model, images, labels, eps=eps)
            theirs = pyautoattack.AutoAttack(model, norm="Linf", eps=eps, seed=0, device="cuda")
            (_, predicted), seconds = timed(lambda: theirs.run_standard_evaluation(images, labels, batch_size=512))
            return row | {"autoattack": (predicted == labels).float().mean().item(), "autoattack_seconds": seconds}

        yield from self._row("audit", "cnn-mnist", lambda: measure("cnn-mnist", Npz(MNIST_SAMPLE).test_split, 0.1))
        if (name := "ResNet, adversarially trained") not in self._read("audit"):
            words = f"fit -c baseline/adversarial-cifar10 -c baseline/adversarial-small {self.size.resnet}".split()
            yield from self._commands(fit := steps.Step(self.options.runs, "resnet", (*words, *self.data, *self.fit)))
            yield from self._row(
                "audit", name, partial(measure, fit.checkpoint, bench.data["cifar10"].test_split, 8 / 255)
            )
        for name, published in bench.honest() if self.options.models else ():
            yield from self._row("audit", name, published)

    def recipe(self) -> Plan:
        """OPL as `neurobust reproduce opl/table-2` trains and attacks it, but narrower and for fewer epochs."""
        size, width = self.size, self.size.channels[0]
        yield from self._timings(_TRAINING, [width])
        epochs = 1 if self.options.tiny else self._epochs(width)
        name, model = f"opl-{width}-channels-{epochs}-epochs", f"--model.network.channels {width} {size.akorn}"
        fit = [*model.split(), "--trainer.max_epochs", str(epochs), *self.fit]
        figures = {figure.evaluation.name.lower(): figure for figure in TABLES["opl/table-2"] if figure.model.source}
        for kind, figure in figures.items():
            if self._read(record := f"recipe/{name}/{kind}/report"):
                continue
            words = f"--robustness.images {size.images} {size.validate} {size.protocol * (kind != 'audit')}".split()
            further = {"fit": fit, "validate": [*words, *self.fit[:4]]}
            last = steps.last_step(figure, 0, self.options.runs, self.data, further)
            yield from self._commands(last)
            (trained,) = (word for word in last.words if isinstance(word, steps.Step))
            bundle(trained.checkpoint, weights := self.options.runs / f"{name}.ckpt", half="")
            print(f"Weights in half precision: {weights}")
            self._write(record, last.report.record | {"gallery": []})  # CIFAR-10 is not ours to hand on

    def _epochs(self, width: int) -> int:
        """As many of each stage as fit in the given minutes, by the speed table."""
        timings = self._read("speed")
        views = sum(float(row["ours, s"]) for row in timings["views"])
        learning = sum(min(float(row["ours, s"]) for row in timings[f"{task}, {width}"]) for task in _TRAINING)
        seconds = _BATCHES * (views + learning) + _BETWEEN_EPOCHS
        return min(max(int(60 * self.options.minutes / seconds), 1), _PAPERS_EPOCHS)

    def _commands(self, last: steps.Step) -> Plan:
        while waiting := last.outstanding():
            yield str(waiting[0]), partial(self._advance, waiting[0])

    def _advance(self, step: steps.Step) -> None:
        """Kills the command when its time is up. It goes on from its last whole epoch, or its last finished job."""

        def launch(words: Sequence[str]) -> None:
            subprocess.run([sys.executable, "-m", "neurobust", *words], timeout=self.options.seconds, check=True)

        def saved() -> set[Path]:
            return {*step.folder.glob("*/last.ckpt"), *step.folder.glob(".unfinished/*/*.pt")}

        before = saved()
        try:
            with patch.object(steps, "launch", launch):
                step.run()
        except subprocess.CalledProcessError as error:
            sys.exit(f"The command above ended with status {error.returncode}. What had finished is kept.")
        except subprocess.TimeoutExpired:
            if saved() == before and not step.done:
                sys.exit(f"The command above saved nothing in {self.options.seconds:g} s. Give it more --seconds.")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"of {', '.join(PARTS)}; the default is all")
    parser.add_argument("--data", type=Path, default="data", help="holds CIFAR-10, or receives it")
    parser.add_argument("--models", type=Path, help="holds the published weights that the docs name, if you have them")
    parser.add_argument("--minutes", type=float, default=60, help="about how long the paper's recipe may train")
    parser.add_argument("--steps", type=int, help="stop after so many steps")
    parser.add_argument("--seconds", type=float, default=540, help="the longest step of a fit or a validation")
    parser.add_argument("--runs", type=Path, default="runs/gpu", help="receives the runs and the trained weights")
    parser.add_argument("--out", type=Path, help="receives the records: RUNS/records, or RUNS/tiny for a rehearsal")
    parser.add_argument("--tiny", action="store_true", help="rehearse every part at a size that measures nothing")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    options = (parser := _parser()).parse_args(arguments)
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"{unknown.pop()} is none of {', '.join(PARTS)}")
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA GPU")
    options.out = options.out or options.runs / ("tiny" if options.tiny else "records")
    (session := Session(options)).claim()
    plan = chain.from_iterable(getattr(session, part)() for part in options.parts)
    for title, take in islice(plan, options.steps):
        print(f"# {title}", flush=True)
        print(f"# took {timed(take)[1]:.0f} s\n", flush=True)
        torch.cuda.empty_cache()  # the next step may be another process
    following = next(plan, None)
    sys.path.append(str(ROOT / "results"))
    print(import_module("speed_tables").gpu_page(options.out))
    print(
        f"Still to do, by the same command: {following[0]}" if following else f"Done. The records are in {options.out}."
    )


if __name__ == "__main__":
    main()
