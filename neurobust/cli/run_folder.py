"""A new folder for each run, and the callbacks that write to it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from jsonargparse import Namespace
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar, TQDMProgressBar
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm
from lightning.pytorch.cli import SaveConfigCallback
from lightning.pytorch.utilities import rank_zero_only

from neurobust.callbacks import Robustness
from neurobust.callbacks.batches import UNFINISHED, ImageCallback
from neurobust.callbacks.best import BestCheckpoint
from neurobust.callbacks.last_step import ValidateLastStep
from neurobust.data import ImageData
from neurobust.errors import InputError
from neurobust.runtime.settings import describe, one_of, without
from neurobust.storage.files import new_folder, replacing


@contextmanager
def run_folder(wanted: Path) -> Iterator[Path]:
    """Makes the folder, and removes it again if the Trainer cannot be built inside the block."""
    if getattr(rank_zero_only, "rank", 0):  # Lightning tells the other ranks where the first one writes
        yield wanted
        return
    new_parents = [folder for folder in wanted.resolve().parents if not folder.exists()]
    path = new_folder(wanted)
    try:
        yield path
    except BaseException:
        with suppress(OSError):  # another run may have moved in
            for folder in (path, *new_parents):
                folder.rmdir()
        raise
    print(f"Run folder: {path}", flush=True)


class SaveConfig(SaveConfigCallback):
    """Writes `config.yaml` in UTF-8, as it is read. Lightning would take the locale's encoding."""

    def save_config(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        with replacing(Path(trainer.default_root_dir, self.config_filename)) as file:
            file.write(self.parser.dump(self.config, skip_none=False).encode())


class _Bar(TQDMProgressBar):
    """In `validate`, the evaluation has the one bar. It is tqdm's, and Rich's would draw over it."""

    def init_validation_tqdm(self) -> Any:
        return super().init_validation_tqdm() if self.trainer.state.fn == "fit" else Tqdm(disable=True)


def listed(setting: object) -> list[Any]:
    """A Trainer setting that may be one object, several, or a switch."""
    return setting if isinstance(setting, list) else [] if isinstance(setting, bool | None) else [setting]


def callbacks_for(built: Namespace, data: ImageData, fitting: bool, folder: Path) -> list[Callback]:
    """The user's callbacks, and those that the settings ask for."""
    model, robustness, callbacks = built.model, built.robustness, [*listed(built.trainer.callbacks)]
    validating = len(data.evaluation_split()[1]) > 0 and built.trainer.limit_val_batches != 0
    monitor = (built.monitor or model.monitors[0]).lower()
    one_of(model.monitors, monitor=monitor)
    wanted = not fitting or describe(robustness) != describe(Robustness()) or "robust" in monitor
    asked = robustness.attacks is not None or (wanted and model.gives_logits)
    if not validating and (built.monitor or (asked and robustness.every_n_epochs != 0)):
        raise InputError("A monitor or an attack needs validation images, and this run has none.")
    if fitting and robustness.mean is not None:
        raise InputError("fit trains on images in [0, 1], so robustness.mean and std are for validate alone.")
    if asked:
        callbacks.append(robustness)
    for each in callbacks:
        if isinstance(each, ImageCallback):  # the next try has another run folder
            each.resume_dir = each.resume_dir or folder.parent / UNFINISHED
    if built.knn.images and built.knn.suits(model, data):
        callbacks.append(built.knn)
    elif "knn" in monitor:
        raise InputError(f"{monitor} needs the kNN probe, which knn.images 0 turns off.")
    if fitting and validating:
        callbacks.append(ValidateLastStep())
    if built.trainer.enable_progress_bar is not False and not any(isinstance(each, ProgressBar) for each in callbacks):
        callbacks.append(_Bar())
    if fitting and built.trainer.enable_checkpointing is not False:
        if validating:
            callbacks.append(BestCheckpoint(folder, monitor, _criterion(built, data, monitor), built.ckpt_path))
        callbacks.append(ModelCheckpoint(folder, "last", save_on_train_epoch_end=True, enable_version_counter=False))
    return callbacks


def _criterion(built: Namespace, data: ImageData, monitor: str) -> Any:
    """What a score of the monitor depends on, apart from the weights in training."""
    probe = built.robustness if "robust" in monitor else built.knn if "knn" in monitor else None
    classifier = built.model.sources.get("classifier")
    parts = {"probe": probe, "data": data, "batches": built.trainer.limit_val_batches, "classifier": classifier}
    unset = [name for name in ("mean", "std", "time_limit") if getattr(built.robustness, name) is None]
    return without(describe(parts), "every_n_epochs", "batch_size", "root", "name", "resume_dir", *unset)
