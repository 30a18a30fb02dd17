"""The trained models that ship with the package."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from bundle import bundle
from PIL import Image
from torch.testing import assert_close

import neurobust
from neurobust import InputError
from neurobust.assets import MNIST_SAMPLE, bundled
from neurobust.data import MNIST
from neurobust.storage import checkpoints
from opl import AKOrNClassifier, XPhiNetPretrain
from tests.miniature import QUICK, record_of, tiny_akorn
from tests.paths import SHARED


def test_the_bundled_models_take_20_mb_at_most():
    assert 0 < sum(path.stat().st_size for path in bundled().values()) <= 20_000_000


@pytest.mark.parametrize("name", bundled())
def test_a_bundled_model_holds_no_optimiser_or_path(name):
    stored = checkpoints.read(name)
    assert not stored.has_optimizer and not re.search(r"'(/|~|[A-Z]:\\)", str([stored.model, stored.data, stored.run]))


def cifar10_test_images(count):
    if not (folder := SHARED / "data" / "cifar10").is_dir():
        pytest.skip("needs CIFAR-10")
    sheet = torch.tensor(np.array(Image.open(folder / "test.webp").convert("RGB")))  # 100 x 100 images
    images = sheet.view(100, 32, 100, 32, 3).permute(0, 2, 4, 1, 3).flatten(0, 1)
    return images[:count] / 255, torch.tensor(np.load(folder / "labels.npz")["labels"][50_000:][:count])


@pytest.mark.parametrize("name", bundled())
def test_a_bundled_model_is_as_accurate_on_real_images_as_its_page_says(name):
    stated = {"cnn-mnist": 0.980, "pcnet-mnist": 0.955, "mixture-mnist": 0.988}
    stated |= {"opl-cifar10": 0.83, "opl-cifar10-v2": 0.89}
    if name.endswith("mnist"):  # on the first 400, and without a random draw
        (images, labels), within = (each[:400] for each in map(np.load(MNIST_SAMPLE).get, ("test_x", "test_y"))), 0.003
        images, labels = torch.tensor(images).view(-1, 1, 28, 28) / 255, torch.tensor(labels)
    else:
        (images, labels), within = cifar10_test_images(300), 0.05
    with torch.no_grad():
        accuracy = (neurobust.load(name)(images).argmax(1) == labels).double().mean().item()
    assert accuracy == pytest.approx(stated[name], abs=within)


def test_a_name_stands_wherever_a_checkpoint_does(cli, data_root):
    words = ["--ckpt_path", "pcnet-mnist", "--model.classifier", "mixture-mnist", "--data.root", data_root]
    transfer = ["-c", "eval/opl-transfer", "--robustness.attacks.transfer.source", "cnn-mnist"]
    record = record_of(cli("validate", *words, *transfer, "--robustness.images", 2))
    assert (record["name"], record["model"]["checkpoint"]) == ("PCnetPurifier (PCnet, PCnetPurifier)", "pcnet-mnist")
    assert "only weights" in cli.fails("fit", *words, *QUICK)


def test_a_file_wins_over_a_name_and_a_miss_lists_the_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("pcnet-mnist").mkdir()
    shutil.copy(bundled()["cnn-mnist"], "mixture-mnist")
    shutil.copy(bundled()["cnn-mnist"], "pcnet-mnist/best.ckpt")
    assert hasattr(neurobust.load("pcnet-mnist"), "purify") and not hasattr(neurobust.load("mixture-mnist"), "purify")
    for name, message in (("./cnn-mnist", "models are: cnn-mnist, "), ("./pcnet-mnist", "in it: best.ckpt")):
        with pytest.raises(InputError, match=message):
            neurobust.load(name)


def test_bundling_a_fine_tuned_model_keeps_its_history_and_drops_its_paths(trainer, data_root, tmp_path):
    pre, fine, target = (tmp_path / f"{name}.ckpt" for name in ("pre", "fine", "bundled"))
    model = AKOrNClassifier(tiny_akorn(), pre, ema_decay=0.9)
    for stage, path in ((XPhiNetPretrain(tiny_akorn(), projection_dim=8), pre), (model, fine)):
        runner = trainer(max_steps=1)
        runner.fit(stage, MNIST(data_root, batch_size=4))
        runner.save_checkpoint(path)
    bundle(fine, target, half="")
    assert str(tmp_path.parent).encode() not in target.read_bytes()
    assert checkpoints.read(target).recipe == checkpoints.read(fine).recipe
    assert_close(neurobust.load(target).state_dict(), model.state_dict(), rtol=1e-3, atol=1e-6)
