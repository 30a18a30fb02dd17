"""The trained models that ship with the package."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from bundle import bundle
from torch.testing import assert_close

import neurobust
from neurobust import InputError
from neurobust.assets import bundled
from neurobust.data import MNIST
from neurobust.storage import checkpoints
from opl import AKOrNClassifier, XPhiNetPretrain
from tests.miniature import QUICK, record_of, tiny_akorn


def test_the_bundled_models_take_20_mb_at_most():
    assert 0 < sum(path.stat().st_size for path in bundled().values()) <= 20_000_000


@pytest.mark.parametrize("name", bundled())
def test_a_bundled_model_classifies_and_holds_no_optimiser_or_path(name, digits):
    stored = checkpoints.read(name)
    assert not stored.has_optimizer and not re.search(r"'(/|~|[A-Z]:\\)", str([stored.model, stored.data, stored.run]))
    on_digits = stored.data["class_path"].endswith(".MNIST")
    images, labels = digits.test[:200] if on_digits else (torch.rand(2, 3, 32, 32), None)
    logits = neurobust.load(name)(images)
    assert logits.shape == (len(images), len(stored.run["data"]["class_names"])) and logits.isfinite().all()
    assert labels is None or (logits.argmax(1) == labels).float().mean() > 0.93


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
