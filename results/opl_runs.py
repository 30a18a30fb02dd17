"""Trains and attacks the models of the study of OPL, and puts their records in results/cifar10.

python results/opl_runs.py DATA_ROOT [--jobs N] [PATTERN ...]

A pattern such as `opl-0/*` or `*/audit` chooses records. Finished steps are not repeated. The bundled models are
measured as they ship, so give a new `opl-cifar10-v2/fit` to benchmarks/bundle.py before you measure it.
"""

import argparse
import json
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import asdict
from fnmatch import fnmatch
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from neurobust.cli import steps
from neurobust.cli.steps import Step
from neurobust.evaluation.suites import PROTOCOLS

V2 = "opl-cifar10-v2"
SEEDS, COMPARED_EPOCHS = (0, 1), 2  # with and without pretraining
DRIVES = (2, 4, 8)  # the gains of the family
PAPERS_EPOCHS = (1, 3, 8)  # at which one run by the paper's recipe is measured

# An eighth of the paper's width starts with larger weights, so Adam's steps are eight times the paper's.
_NARROW = "--model.network.channels 16 --model.learning_rate 8e-4 --data.batch_size 64"
_PAPERS_NETWORKS = {
    "paper": "-c opl/finetune-cifar10",
    "resnet": "-c baseline/resnet50-cifar10 --model.network.depth 18 --model.network.small_stem true",
}

_PGD = {"class_path": "PGD", "init_args": asdict(PROTOCOLS["opl-pgd"]["PGD-20"])}
MEASUREMENTS = {
    "clean": "--robustness.images 10000 --robustness.attacks {} --robustness.draws 1",
    "audit": "-c eval/audit --robustness.images 128",
    "autoattack-rand": "-c eval/autoattack-rand --robustness.images 64",
    "pgd": f"--robustness.attacks {json.dumps({'PGD-20': _PGD}, separators=(',', ':'))} --robustness.images 64",
}
_QUICK = ("audit", "clean")
_USUAL = ("autoattack-rand", *_QUICK)


class Study:
    """The step behind each record. The longest chains come first."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.data = options, ("--data.root", str(options.data_root.resolve()))
        self.records = dict(self._records())

    def _fit(self, arguments: str, *source: str | Step, seed: int = 0) -> Step:
        more = (*self.data, "--seed_everything", str(seed), *shlex.split(self.options.fit))
        return Step(self.options.runs, "fit", ("fit", *arguments.split(), *source, *more))

    def _measured(
        self, name: str, model: Step | str, kinds: Sequence[str] = _QUICK, oscillates: bool = True
    ) -> Iterator[tuple[str, Step]]:
        if isinstance(model, Step):
            yield f"{name}/fit", model
        for kind in kinds:
            words = MEASUREMENTS[kind].split() + ["-c", "eval/dynamics"] * (kind == "clean" and oscillates)
            words += ["--trainer.limit_val_batches", "2"] * (kind != "clean")
            words += ["--robustness.name", name, *self.data, *shlex.split(self.options.validate)]
            yield f"{name}/{kind}", Step(self.options.runs, "validate", ("validate", "--ckpt_path", model, *words))

    def _records(self) -> Iterator[tuple[str, Step]]:
        pretrained = [self._fit("-c opl/pretrain-v2", seed=seed) for seed in SEEDS]
        yield f"{V2}/fit", self._fit("-c opl/finetune-v2 --model.pretrained", pretrained[0])
        yield from self._measured(V2, V2, (*_USUAL, "pgd"))

        brief = f"-c opl/finetune-v2 --trainer.max_epochs {COMPARED_EPOCHS}"
        for seed, source in zip(SEEDS, pretrained, strict=True):
            yield f"pretraining-{seed}/fit", source
            yield from self._measured(f"opl-{seed}", self._fit(f"{brief} --model.pretrained", source, seed=seed))
            yield from self._measured(f"alone-{seed}", self._fit(brief, seed=seed))

        for name, network in _PAPERS_NETWORKS.items():
            oscillates = name == "paper"
            kinds = (*_QUICK, "pgd") if oscillates else _QUICK
            resumed: tuple[str | Step, ...] = ()
            for epochs in PAPERS_EPOCHS:
                last = self._fit(f"{network} {_NARROW} --trainer.max_epochs {epochs}", *resumed)
                yield from self._measured(f"{name}-{epochs}", last, kinds, oscillates)
                resumed = ("--ckpt_path", last)

        retuning = "--weights opl-cifar10 --model.learning_rate 0.005 --trainer.max_epochs 1"
        for drive in DRIVES:
            gains = f"--model.network.coupling_gain 1.6 --model.network.drive_gain {drive}"
            yield from self._measured(f"drive-{drive}", self._fit(f"{retuning} {gains}"), _USUAL)
        yield from self._measured("opl-cifar10", "opl-cifar10", _USUAL)
        control = self._fit("-c baseline/adversarial-cifar10 -c baseline/adversarial-small")
        yield from self._measured("adversarial", control, _USUAL, oscillates=False)


def keep(step: Step, folder: Path) -> None:
    """A fit leaves its curves on the held-out images. A report goes without its pictures, which are not ours."""
    folder.mkdir(parents=True, exist_ok=True)
    if step.kind == "validate":
        name, record = "report", step.report.record | {"gallery": [], "per_image": None}
        for found in step.folder.glob("*/dynamics/dynamics.json"):
            shutil.copy(found, folder)
    else:
        name, record = "curves", {}
        for events in (EventAccumulator(str(path)).Reload() for path in sorted(step.folder.glob("*/events.*"))):
            for tag in (tag for tag in events.Tags()["scalars"] if tag.startswith("val/")):
                record.setdefault(tag, {}).update({each.step + 1: round(each.value, 4) for each in events.Scalars(tag)})
    (folder / f"{name}.json").write_text(json.dumps(record, separators=(",", ":")) + "\n", encoding="utf-8")


def _logged(words: Sequence[str]) -> None:
    """Several commands run at once, so each writes to a file in its own folder."""
    (folder := Path(words[words.index("--trainer.default_root_dir") + 1])).mkdir(parents=True, exist_ok=True)
    with (folder / "output.txt").open("ab") as file:
        command = [sys.executable, "-m", "neurobust", *words, "--trainer.enable_progress_bar", "false"]
        subprocess.run(command, stdout=file, stderr=file, check=True)


def run(wanted: dict[str, Step], jobs: int, out: Path) -> bool:
    """Starts each step once its sources have finished. Returns whether all did."""
    steps.launch = _logged
    waiting, running = dict(wanted), dict[Future[None], str]()
    with ThreadPoolExecutor(jobs) as pool:
        while True:
            for name, step in list(waiting.items()):
                if len(running) < jobs and len(left := step.outstanding()) <= 1:
                    running[pool.submit(waiting.pop(name).run if left else waiting.pop(name).outstanding)] = name
            if not running:
                return all(step.done for step in wanted.values())
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                step = wanted[name := running.pop(future)]
                if not (failed := future.exception()):
                    keep(step, out / name)
                print(f"{name}: {'failed' if failed else 'done'} in {step.folder}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_root", type=Path)
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="PATTERN")
    parser.add_argument("--jobs", type=int, default=1, help="commands that run at once")
    parser.add_argument("--runs", type=Path, default=Path("runs/opl-results"))
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "cifar10")
    parser.add_argument("--fit", default="", help="further arguments for each fit, as for a rehearsal")
    parser.add_argument("--validate", default="", help="the same for each evaluation")
    options = parser.parse_intermixed_args()
    records = Study(options).records
    chosen = {name: step for name, step in records.items() if any(fnmatch(name, each) for each in options.patterns)}
    if not chosen:
        parser.error(f"No record has such a name. They are: {', '.join(records)}")
    needed = {source for step in chosen.values() for source in (step, *step.outstanding())}
    sys.exit(not run({name: step for name, step in records.items() if step in needed}, options.jobs, options.out))


if __name__ == "__main__":
    main()
