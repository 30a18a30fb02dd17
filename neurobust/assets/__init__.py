"""Files that ship with the package. README.md beside them gives their credits."""

from pathlib import Path

MNIST_SAMPLE = Path(__file__).with_name("mnist-sample.npz")
