"""The models that have published weights, with the budgets at which their robustness is known."""

from collections.abc import Callable
from pathlib import Path

import public_models as public
from torch import nn

from zoo.case import Case
from zoo.schott import analysis_by_synthesis, binary_cnn
from zoo.soap import soap


def _from(file: str, load: Callable[[Path], nn.Module]) -> Callable[[Path], nn.Module]:
    return lambda models: load(models / f"{file}.pt")


HONEST = {
    "wong-kolter-mnist": Case(_from("published/wong-kolter-mnist", public.cnn_a_mnist), "mnist", "linf", 0.1),
    "raghunathan-mnist": Case(_from("published/raghunathan-mnist", public.raghunathan_mnist), "mnist", "linf", 0.1),
    "cnn-a-mnist": Case(_from("published/cnn-a-mnist", public.cnn_a_mnist), "mnist", "linf", 0.3),
    "tiny-mnist": Case(_from("published/tiny-mnist", public.tiny_mnist), "mnist", "linf", 0.3),
    "trades-mnist": Case(_from("trades-mnist", public.trades_mnist), "mnist", "linf", 0.3),
    "cnn-a-cifar10": Case(_from("published/cnn-a-cifar10", public.cnn_a_cifar10), "cifar10", "linf", 2 / 255),
    "adversarial-resnet-cifar10": Case(
        _from("adversarial-resnet-cifar10", public.adversarial_resnet), "cifar10", "linf", 8 / 255
    ),
    "resnet20-cifar10": Case(_from("resnet20-cifar10", public.ResNet20), "cifar10", "linf", 8 / 255),
}

PUBLISHED = {
    "binary-mnist": Case(_from("published/binary-mnist", binary_cnn), "mnist", "linf", 0.3),
    "abs-mnist": Case(_from("published/abs-mnist", analysis_by_synthesis), "mnist", "l2", 1.5),
    "soap-cifar10": Case(_from("published/soap-cifar10", soap), "cifar10", "linf", 8 / 255),
}

# Indices into the test set. At its model's budget in HONEST, each image has an adversarial example.
HARD_IMAGES = {
    "cnn-a-mnist": [
        3343, 9711, 1729, 9697, 7071, 2113, 4311, 8374, 4868, 4547,
        8049, 8258, 3468, 2318, 8702, 2769, 273, 8578, 7799, 2745,
    ],
    "tiny-mnist": [
        1406, 2244, 6605, 4974, 7027, 9754, 4633, 1105, 4479, 9751,
        7903, 3542, 9680, 3343, 333, 4963, 758, 4432, 1028, 8847,
    ],
    "cnn-a-cifar10": [8885, 717, 8758],
}  # fmt: skip
