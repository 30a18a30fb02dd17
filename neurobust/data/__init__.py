"""Data modules. Each holds its images as one uint8 tensor and gives batches of floats in [0, 1], NCHW."""

from neurobust.data.module import ImageData
from neurobust.data.own import ImageFolder, Npz
from neurobust.data.published import CIFAR10, CIFAR10C, CIFAR100, CIFAR100C, MNIST

__all__ = ["CIFAR10", "CIFAR10C", "CIFAR100", "CIFAR100C", "MNIST", "ImageData", "ImageFolder", "Npz"]
