"""How a Trainer writes and reads checkpoint files."""

import io
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from neurobust.storage import checkpoints
from neurobust.storage.files import replacing


class AtomicCheckpointIO(TorchCheckpointIO):
    """A Trainer plugin that replaces a checkpoint in one step. Every `Method` brings it.

    Lightning moves a new checkpoint in from the system's temporary folder. From another file system, and always on
    Windows, that is a copy over the old one, and a kill or a full disk during it loses both.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        local = str(path).removeprefix("file://")
        if "://" in local or storage_options is not None:  # an object store replaces whole files by itself
            super().save_checkpoint(checkpoint, path, storage_options)
            return
        torch.save(checkpoint, content := io.BytesIO())  # in a file, it would turn a full disk into a RuntimeError
        with replacing(Path(local).expanduser()) as file:
            file.write(content.getbuffer())


class SafeCheckpointIO(AtomicCheckpointIO):
    """A Trainer plugin that replaces checkpoints in one step, and opens files and bundled names as `load` does."""

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return checkpoints.read_tensors(path)
