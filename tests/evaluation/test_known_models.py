"""Published weights and full data sets, where a `shared` folder beside the repository has them."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from public_models import ResNet20, trades_mnist

from neurobust import evaluate
from neurobust.data import CIFAR10, MNIST
from opl import AKOrN
from tests.paths import SHARED

pytestmark = pytest.mark.skipif(not (SHARED / "models").is_dir(), reason="needs the published weights and data")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    subprocess.run([sys.executable, SHARED / "data" / "unpack.py", folder, "mnist", "cifar10"], check=True)
    return folder


@pytest.mark.parametrize(("cls", "arrays"), [(MNIST, "mnist.npz"), (CIFAR10, "cifar10.npz")])
def test_the_published_files_are_read_whole(cls, arrays, root, offline):
    contents, expected = cls(root).contents, np.load(root / arrays)
    for name, split in (("train", contents.train), ("test", contents.test)):
        assert np.array_equal(split.images.permute(0, 2, 3, 1), expected[f"{name}_x"])
        assert np.array_equal(split.labels, expected[f"{name}_y"])


def test_the_audit_takes_resnet20_to_zero(root):
    report = evaluate(ResNet20(SHARED / "models" / "resnet20-cifar10.pt"), *CIFAR10(root).contents.test[:64])
    assert report.clean_accuracy > 0.85
    assert (report.robust_accuracy, report.warnings) == (0, [])


def test_an_adversarially_trained_model_gets_no_warning(digits):
    report = evaluate(trades_mnist(SHARED / "models" / "trades-mnist.pt"), *digits.test[:32], eps=0.3, effort=0.2)
    assert report.robust_accuracy > 0.8
    assert report.warnings == []


def test_a_trained_akorn_is_accurate_and_found_to_mask_its_gradient(root):
    net, test = AKOrN.from_reference(SHARED / "models" / "akorn16-cifar10.pt"), CIFAR10(root).contents.test
    with torch.no_grad():
        assert (net(test[:512][0]).argmax(1) == test.labels[:512]).float().mean() == pytest.approx(0.44, abs=0.04)
    assert "mostly noise" in evaluate(net, *test[:8], "pgd", effort=0.1).warnings[0]
