"""How a Trainer writes and reads checkpoint files."""

from pathlib import Path
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.plugins import TorchCheckpointIO

from neurobust.storage import checkpoints


class AtomicCheckpointIO(TorchCheckpointIO):
    """A Trainer plugin that replaces a checkpoint in one step. Every `Method` brings it.

    Lightning moves a new checkpoint in from the system's temporary folder. From another file system that is a copy
    over the old one, and a kill or a full disk during it loses both.
    """

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str | Path, storage_options: Any = None) -> None:
        try:
            super().save_checkpoint(checkpoint, f"{path}.partial", storage_options)
            get_filesystem(path).mv(f"{path}.partial", str(path))
        finally:
            self.remove_checkpoint(f"{path}.partial")


class SafeCheckpointIO(AtomicCheckpointIO):
    """Also opens files and bundled names as `load` does."""

    def load_checkpoint(
        self, path: str | Path, map_location: Any = None, weights_only: bool | None = None
    ) -> dict[str, Any]:
        return checkpoints.read_tensors(path)
