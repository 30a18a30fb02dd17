"""The finished jobs of an evaluation, on disk."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from neurobust.errors import InputError
from neurobust.storage.checkpoints import read_tensors
from neurobust.storage.files import replacing


@dataclass(frozen=True)
class SavedJobs:
    """One file for each job."""

    folder: Path

    def get(self, key: str) -> dict[str, Any] | None:
        if not (path := self.folder / f"{key}.pt").exists():
            return None
        if (saved := read_tensors(path)).keys() != {"result", "spent"}:
            raise InputError(f"{path} is not the saved work of an evaluation. Delete it.")
        return saved

    def put(self, key: str, record: dict[str, Any]) -> None:
        with replacing(self.folder / f"{key}.pt") as file:
            torch.save(record, file)

    def delete(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
