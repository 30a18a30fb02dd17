"""Commands that run once: each has a folder named after its settings, and goes on where it stopped."""

import hashlib
import json
import shlex
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from neurobust.cli.arguments import CommandLine
from neurobust.errors import InputError
from neurobust.papers import Figure, Model
from neurobust.report import Report
from neurobust.report.page import RecordPage


def launch(words: Sequence[str]) -> None:
    """In a process of its own, because Lightning starts further ranks by repeating a process's command line."""
    if status := subprocess.run([sys.executable, "-m", "neurobust", *words], check=False).returncode:
        raise InputError(f"The command above ended with status {status}. What had finished is kept for the next try.")


@dataclass(frozen=True)
class Step:
    """One `fit` or `validate` under `root`. Another step among its words stands for that step's checkpoint.

    A `validate` has finished once it has left a `page` of this kind.
    """

    root: Path
    kind: str
    words: tuple["str | Step", ...]
    page: type[RecordPage] = Report

    @property
    def folder(self) -> Path:
        """It depends on what the configs hold, so a changed preset is never taken for finished work. Nor is an
        evaluation by another release, whose attacks may be weaker."""
        line = CommandLine([word.folder.name if isinstance(word, Step) else word for word in self.words])
        settings = json.dumps([line.configs, line.flags, self.kind == "validate" and version("neurobust")], default=str)
        return self.root / f"{self.kind}-{hashlib.sha256(settings.encode()).hexdigest()[:10]}"

    @property
    def checkpoint(self) -> Path:
        """The weights at the end of a fit. The file appears only then."""
        return self.folder / "final.ckpt"

    @property
    def report(self) -> Any:
        """The `page` that it left, or None. One that Ctrl-C cut short does not count."""
        found = self._newest(f"{self.page.kind}.json")
        report = None if found is None else self.page.load(found)
        return None if isinstance(report, Report) and report.typed.stopped == "interrupted" else report

    @property
    def done(self) -> bool:
        return self.checkpoint.is_file() or self.report is not None

    @property
    def arguments(self) -> list[str]:
        words = [str(word.checkpoint) if isinstance(word, Step) else word for word in self.words]
        stopped = self._newest("last.ckpt")
        resume = ["--ckpt_path", str(stopped)] if stopped else []
        return [*words, "--trainer.default_root_dir", str(self.folder), *resume]

    def __str__(self) -> str:
        return (subprocess.list2cmdline if sys.platform == "win32" else shlex.join)(["neurobust", *self.arguments])

    def outstanding(self) -> list["Step"]:
        """What must still run for it to be done, in order. A finished step needs none of its sources."""
        if self.done:
            return []
        return [*(step for word in self.words if isinstance(word, Step) for step in word.outstanding()), self]

    def run(self) -> None:
        launch(self.arguments)
        if trained := self._newest("last.ckpt"):
            trained.replace(self.checkpoint)
        if not self.done:
            raise InputError(f"The command above left neither a last.ckpt nor a {self.page.kind} in {self.folder}.")

    def _newest(self, name: str) -> Path | None:
        return max(self.folder.glob(f"*/{name}"), key=lambda path: path.stat().st_mtime, default=None)


def last_step(figure: Figure, seed: int, root: Path, data: Sequence[str], further: Mapping[str, Sequence[str]]) -> Step:
    """The `validate` that measures a figure. `data` says where the data is, and `further` has more arguments for
    every `fit`, for the fits of one stage, and for `validate`."""

    def checkpoint_of(model: Model | None) -> list[Step]:
        if model is None:
            return []
        given = (*data, "--seed_everything", str(seed), *further.get("fit", ()), *further.get(model.stage, ()))
        return [Step(root, model.stage, ("fit", *model.arguments.split(), *checkpoint_of(model.source), *given))]

    evaluation = figure.evaluation
    words: list[str | Step] = ["validate", "--ckpt_path", *checkpoint_of(figure.model), *evaluation.arguments.split()]
    words += [*checkpoint_of(evaluation.source), *further.get("validate", ())]
    return Step(root, "validate", tuple(words), evaluation.page)
