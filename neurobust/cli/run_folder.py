"""A new folder for each run, and the logger and callbacks that write to it."""

import time
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from jsonargparse import Namespace
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar, TQDMProgressBar
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

from neurobust.callbacks import Robustness
from neurobust.callbacks.last_step import ValidateLastStep
from neurobust.data import ImageData
from neurobust.errors import InputError
from neurobust.runtime.settings import describe, is_own, one_of
from neurobust.storage.files import new_folder
from neurobust.training.method import Method


class RunFolder:
    """Made on entering, and removed again if the Trainer cannot be built inside the block."""

    def __init__(self, command: str, built: Namespace, model: Method, data: ImageData) -> None:
        self._built, self._model, self._fitting = built, model, command == "fit"
        self._validating = len(data.evaluation_split()[1]) > 0 and built.trainer.limit_val_batches != 0
        self._can_probe = hasattr(model, "represent") and data.contents.train is not None
        self._root = Path(built.trainer.default_root_dir or ".").expanduser()
        self._path = self._root / f"{time.strftime('%Y%m%d-%H%M%S')}-{command}-{type(model).__name__}"
        self._first_rank = getattr(rank_zero_only, "rank", 0) == 0  # Lightning tells the others where it writes

    def __enter__(self) -> Self:
        if self._first_rank:
            self._new_parents = [folder for folder in self._path.resolve().parents if not folder.exists()]
            self._path = new_folder(self._path)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        if self._first_rank and error is not None:
            with suppress(OSError):  # another run may have moved in
                for folder in (self._path, *self._new_parents):
                    folder.rmdir()
        elif self._first_rank:
            print(f"Run folder: {self._path}", flush=True)

    @property
    def trainer_settings(self) -> dict[str, Any]:
        given = self._built.trainer.logger
        others = [given] if isinstance(given, Logger) else given if isinstance(given, list) else []
        board = TensorBoardLogger(self._path, name="", version="", default_hp_metric=False)
        return {"default_root_dir": self._path, "logger": given is not False and [board, *others]}

    @property
    def callbacks(self) -> list[Callback]:
        built, robustness = self._built, self._built.robustness
        monitor = built.monitor or self._model.monitors[0]
        one_of(self._model.monitors, monitor=monitor)
        wanted = not self._fitting or describe(robustness) != describe(Robustness()) or "robust" in monitor
        asked = robustness.attacks is not None or (wanted and self._model.gives_logits)
        robustness.resume_dir = robustness.resume_dir or self._root / ".unfinished"
        callbacks: list[Callback] = [robustness] if asked else []
        if not self._validating and (built.monitor or (asked and robustness.every_n_epochs != 0)):
            raise InputError("A monitor or an attack needs validation images, and this run has none.")
        if asked:
            robustness.check(self._model, self._fitting)
        given = built.trainer.callbacks if isinstance(built.trainer.callbacks, list) else [built.trainer.callbacks]
        for callback in given:
            if is_own(type(callback)) and hasattr(callback, "check") and not isinstance(callback, Robustness):
                callback.check(self._model)
        if self._can_probe and built.knn.images:
            callbacks.append(built.knn)
        elif "knn" in monitor:
            raise InputError(f"{monitor} needs the kNN probe, which knn.images 0 turns off.")
        if self._fitting and self._validating:
            callbacks.append(ValidateLastStep())
        if built.trainer.enable_progress_bar is not False and not any(isinstance(each, ProgressBar) for each in given):
            callbacks.append(TQDMProgressBar())  # the attacks' bars are tqdm's, and Rich's would draw over them
        if self._fitting and built.trainer.enable_checkpointing is not False:
            if self._validating:
                mode = "max" if monitor.endswith("accuracy") else "min"
                callbacks.append(ModelCheckpoint(self._path, "best", monitor, mode=mode, enable_version_counter=False))
            last = ModelCheckpoint(self._path, "last", save_on_train_epoch_end=True, enable_version_counter=False)
            callbacks.append(last)
        return callbacks
