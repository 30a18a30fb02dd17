from .datasets import TorchDataset
from .module import ImageData
from .own import ImageFolder, Npz
from .published import CIFAR10, CIFAR10C, CIFAR100, CIFAR100C, MNIST

__all__ = ["CIFAR10", "CIFAR10C", "CIFAR100", "CIFAR100C", "MNIST", "ImageData", "ImageFolder", "Npz", "TorchDataset"]
