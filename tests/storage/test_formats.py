"""Files that a release wrote must open in every later one. Add to fixtures/format-*; never change what is there."""

import pytest
import torch
from torch.testing import assert_close

import neurobust
from neurobust.data import Npz
from neurobust.report import Comparison
from opl import AKOrN, AKOrNClassifier
from tests.paths import FIXTURES

FORMAT_1 = FIXTURES / "format-1"


@pytest.mark.parametrize("name", ["cnn", "fc", "pcnet", "opl"])
def test_a_format_1_checkpoint_gives_its_logits_and_resumes(name, cli):
    images, _ = Npz(FORMAT_1 / "noise.npz").contents.train[:4]
    assert_close(neurobust.load(FORMAT_1 / f"{name}.ckpt")(images), torch.load(FORMAT_1 / "logits.pt")[name])
    resume = [
        "--ckpt_path",
        FORMAT_1 / f"{name}.ckpt",
        "--data.root",
        FORMAT_1 / "noise.npz",
        "--trainer.max_epochs",
        2,
    ]
    assert torch.load(cli("fit", *resume) / "last.ckpt")["epoch"] == 1


def test_a_format_1_pretraining_starts_a_fine_tuning():
    network = AKOrN(2, steps=1, layers=1, in_channels=1, deterministic=True)
    AKOrNClassifier(network, FORMAT_1 / "xphinet.ckpt").start_fresh()
    stored = torch.load(FORMAT_1 / "xphinet.ckpt")["state_dict"]
    assert_close(network.stem.weight, stored["xphinet.slow_encoder.backbone.stem.weight"])


def test_a_format_1_pretraining_resumes(cli):
    files = ["--ckpt_path", FORMAT_1 / "xphinet.ckpt", "--data.root", FORMAT_1 / "noise.npz"]
    assert torch.load(cli("fit", *files, "--trainer.max_epochs", 2) / "last.ckpt")["epoch"] == 1


def test_a_format_1_report_renders(tmp_path):
    report = neurobust.Report.load(FORMAT_1)
    assert f"{report.robust_accuracy:.1%}" in Comparison([report]).save(tmp_path).read_text(encoding="utf-8")
