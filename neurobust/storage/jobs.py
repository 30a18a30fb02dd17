"""The finished jobs of an evaluation, on disk."""

import io
import shutil
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from filelock import FileLock, Timeout

from neurobust.errors import InputError
from neurobust.storage.checkpoints import read_tensors
from neurobust.storage.files import numbered, replacing


class SavedJobs:
    """One file for each job, in a folder that it locks. While another run holds `wanted`, it takes a numbered one."""

    def __init__(self, wanted: Path) -> None:
        rank = dist.get_rank() if dist.is_initialized() else 0  # the ranks of one run do different jobs
        left_over = sorted(wanted.resolve().parent.glob(f"{wanted.name}-*")) if not wanted.exists() else []
        for folder in chain(left_over, numbered(wanted)):
            self.folder, self._lock = folder, FileLock(folder / f"rank-{rank}.lock", is_singleton=True)
            with suppress(Timeout):
                self._lock.acquire(blocking=False)
                return

    def get(self, key: str) -> dict[str, Any] | None:
        if not (path := self.folder / f"{key}.pt").exists():
            return None
        if (saved := read_tensors(path)).keys() != {"result", "spent"}:
            raise InputError(f"{path} is not the saved work of an evaluation. Delete it.")
        return saved

    def put(self, key: str, record: dict[str, Any]) -> None:
        torch.save(record, content := io.BytesIO())  # in a file, it would turn a full disk into a RuntimeError
        with replacing(self.folder / f"{key}.pt") as file:
            file.write(content.getbuffer())

    def delete(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self._lock.release(force=True)
        with suppress(OSError):  # Windows keeps the folder for as long as its lock is held
            self.folder.rmdir()
