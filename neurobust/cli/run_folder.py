"""A new folder for each run, and the callbacks that write to it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from jsonargparse import Namespace
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint, ProgressBar, TQDMProgressBar
from lightning.pytorch.utilities import rank_zero_only

from neurobust.callbacks import Robustness
from neurobust.callbacks.last_step import ValidateLastStep
from neurobust.data import ImageData
from neurobust.errors import InputError
from neurobust.runtime.settings import describe, one_of
from neurobust.storage.files import new_folder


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


def listed(setting: object) -> list:
    """A Trainer setting that may be one object, several, or a switch."""
    return setting if isinstance(setting, list) else [] if isinstance(setting, bool | None) else [setting]


def callbacks_for(built: Namespace, data: ImageData, fitting: bool, folder: Path) -> list[Callback]:
    """The user's callbacks, and those that the settings ask for."""
    model, robustness, callbacks = built.model, built.robustness, [*listed(built.trainer.callbacks)]
    validating = len(data.evaluation_split()[1]) > 0 and built.trainer.limit_val_batches != 0
    monitor = built.monitor or model.monitors[0]
    one_of(model.monitors, monitor=monitor)
    wanted = not fitting or describe(robustness) != describe(Robustness()) or "robust" in monitor
    asked = robustness.attacks is not None or (wanted and model.gives_logits)
    if not validating and (built.monitor or (asked and robustness.every_n_epochs != 0)):
        raise InputError("A monitor or an attack needs validation images, and this run has none.")
    if asked:
        robustness.resume_dir = robustness.resume_dir or folder.parent / ".unfinished"
        callbacks.append(robustness)
    if built.knn.images and built.knn.suits(model, data):
        callbacks.append(built.knn)
    elif "knn" in monitor:
        raise InputError(f"{monitor} needs the kNN probe, which knn.images 0 turns off.")
    if fitting and validating:
        callbacks.append(ValidateLastStep())
    if built.trainer.enable_progress_bar is not False and not any(isinstance(each, ProgressBar) for each in callbacks):
        callbacks.append(TQDMProgressBar())  # the attacks' bars are tqdm's, and Rich's would draw over them
    if fitting and built.trainer.enable_checkpointing is not False:
        if validating:
            mode = "max" if monitor.endswith("accuracy") else "min"
            callbacks.append(ModelCheckpoint(folder, "best", monitor, mode=mode, enable_version_counter=False))
        callbacks.append(ModelCheckpoint(folder, "last", save_on_train_epoch_end=True, enable_version_counter=False))
    return callbacks
