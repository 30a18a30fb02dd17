"""Keeps the best checkpoint of a whole run, across resumes."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_only

from neurobust.errors import InputError
from neurobust.storage.checkpoints import read_tensors
from neurobust.storage.files import replacing


class BestCheckpoint(ModelCheckpoint):
    """Writes `best.ckpt`. Lightning would forget the best so far when a run goes on in a new folder.

    Args:
        folder: Where it goes.
        monitor: An accuracy is maximised, and any other metric minimised.
        criterion: Plain data on all else that the score depends on. An earlier score counts only if this is the same.
        resumed: The checkpoint that the run goes on from. The best so far lies beside it.
    """

    def __init__(self, folder: Path, monitor: str, criterion: Any, resumed: str | None) -> None:
        mode = "max" if monitor.endswith("accuracy") else "min"
        super().__init__(folder, "best", monitor, mode=mode, enable_version_counter=False)
        self._criterion, self._resumed = criterion, resumed

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"criterion": self._criterion}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        earlier, path, best = Path(self._resumed or "").parent / "best.ckpt", Path(f"{self.dirpath}/best.ckpt"), {}
        with suppress(InputError):  # it may have been deleted
            best = read_tensors(earlier).get("callbacks", {}).get(self.state_key, {})
        same_run = any(best.get(key) == state_dict[key] for key in ("dirpath", "best_model_score"))
        if same_run and best.get("criterion") == self._criterion:
            rank_zero_only(_copy)(earlier, path)
            self.best_model_path = self.kth_best_model_path = str(path)
            self.best_model_score = self.kth_value = self.best_k_models[str(path)] = best["best_model_score"]


def _copy(source: Path, target: Path) -> None:
    with source.open("rb") as original, replacing(target) as file:
        shutil.copyfileobj(original, file)
