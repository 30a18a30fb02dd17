"""Data modules. Each holds its images as one uint8 tensor and gives batches of floats in [0, 1], NCHW."""

from typing import TYPE_CHECKING

from neurobust.runtime.lazy import exports

if TYPE_CHECKING:
    from neurobust.data.module import ImageData
    from neurobust.data.own import ImageFolder, Npz
    from neurobust.data.published import CIFAR10, CIFAR10C, CIFAR100, CIFAR100C, MNIST

__all__ = ["CIFAR10", "CIFAR10C", "CIFAR100", "CIFAR100C", "MNIST", "ImageData", "ImageFolder", "Npz"]

__getattr__ = exports(
    __name__,
    {
        "module": ["ImageData"],
        "own": ["ImageFolder", "Npz"],
        "published": ["CIFAR10", "CIFAR10C", "CIFAR100", "CIFAR100C", "MNIST"],
    },
)
