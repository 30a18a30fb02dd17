"""Files that ship with the package. README.md beside them describes them, and gives their credits."""

from pathlib import Path

FOLDER = Path(__file__).parent
MNIST_SAMPLE = FOLDER / "mnist-sample.npz"


def bundled() -> dict[str, Path]:
    """The trained models' checkpoints, by name."""
    return {path.stem: path for path in sorted(FOLDER.glob("*.ckpt"))}
