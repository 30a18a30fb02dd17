"""Files that a release wrote must open in every later one. Add to fixtures/format-*; never change what is there."""

import re
import shutil

import pytest
from torch.testing import assert_close

import neurobust
from neurobust.attacks.adversary import Adversary
from neurobust.data import Npz
from neurobust.report import Comparison
from opl import AKOrN, AKOrNClassifier
from tests.miniature import on_host, record_of
from tests.paths import FIXTURES

FORMAT_1 = FIXTURES / "format-1"


@pytest.mark.parametrize("name", ["cnn", "fc", "pcnet", "opl"])
def test_a_format_1_checkpoint_gives_its_logits_and_resumes(name, cli):
    images, _ = Npz(FORMAT_1 / "noise.npz").contents.train[:4]
    assert_close(neurobust.load(FORMAT_1 / f"{name}.ckpt")(images), on_host(FORMAT_1 / "logits.pt")[name])
    resume = [
        "--ckpt_path",
        FORMAT_1 / f"{name}.ckpt",
        "--data.root",
        FORMAT_1 / "noise.npz",
        "--trainer.max_epochs",
        2,
    ]
    assert on_host(cli("fit", *resume) / "last.ckpt")["epoch"] == 1


def test_a_format_1_pretraining_starts_a_fine_tuning():
    network = AKOrN(2, steps=1, layers=1, in_channels=1, deterministic=True)
    AKOrNClassifier(network, FORMAT_1 / "xphinet.ckpt").start_fresh()
    stored = on_host(FORMAT_1 / "xphinet.ckpt")["state_dict"]
    assert_close(network.stem.weight, stored["xphinet.slow_encoder.backbone.stem.weight"])


def test_a_format_1_pretraining_resumes(cli):
    files = ["--ckpt_path", FORMAT_1 / "xphinet.ckpt", "--data.root", FORMAT_1 / "noise.npz"]
    assert on_host(cli("fit", *files, "--trainer.max_epochs", 2) / "last.ckpt")["epoch"] == 1


def test_a_format_1_report_renders(tmp_path):
    report = neurobust.Report.load(FORMAT_1)
    assert f"{report.robust_accuracy:.1%}" in Comparison([report]).save(tmp_path).read_text(encoding="utf-8")


@pytest.fixture
def old_files(cli, tmp_path):
    """The saved configs name their data and checkpoints from the current folder."""
    shutil.copytree(FORMAT_1, tmp_path, dirs_exist_ok=True)


def class_paths(*texts):
    return {name for text in texts for name in re.findall(r"class_path\W+([\w.]+)", str(text))}


def test_the_saved_config_of_a_format_1_fit_repeats_it_and_resumes_it(old_files, cli):
    again = cli("fit", "-c", "fit-config.yaml") / "last.ckpt"
    assert_close(on_host(again)["state_dict"], on_host("fit.ckpt")["state_dict"], rtol=1e-3, atol=1e-5)
    resumed = cli("fit", "-c", "fit-config.yaml", "--ckpt_path", "fit.ckpt", "--trainer.max_epochs", 2) / "best.ckpt"
    model = neurobust.load(resumed)
    assert (model.adversary, model.ema_decay, model.augmentation.shift) == (Adversary(eps=0.1, steps=1), 0.9, 1)
    assert on_host(resumed)["global_step"] == 2 * on_host(again)["global_step"]


def test_the_saved_config_of_a_resumed_format_1_run_repeats_it(old_files, cli):
    run, expected = cli("fit", "-c", "resumed-config.yaml"), on_host("resumed-stems.pt")
    saved = on_host(run / "last.ckpt")
    assert_close({name: saved["state_dict"][name] for name in expected}, expected)
    assert saved["neurobust"]["format_version"] == 2 and (run / "dynamics-step-2" / "phases.png").is_file()
    assert class_paths(saved["neurobust"]["model"], saved["neurobust"]["data"]) == {
        "neurobust.data.Npz",
        "neurobust.data.augmentation.Augmentation",
        "opl.AKOrN",
        "opl.XPhiNetPretrain",
    }


def test_the_saved_config_of_a_format_1_evaluation_repeats_it_under_public_names(old_files, cli):
    run = cli("validate", "-c", "validate-config.yaml")
    pgd, transfer, square = (row["settings"]["init_args"] for row in record_of(run)["attacks"])
    assert (pgd["steps"], transfer["pgd"]["init_args"]["steps"], square["queries"]) == (2, 2, 5)
    assert (record_of(run)["threat"]["eps"], neurobust.Report.load(run).clean_accuracy) == (0.02, 0.75)
    assert class_paths((run / "config.yaml").read_text(), record_of(run)) == {
        *(f"neurobust.attacks.{name}" for name in ("PGD", "Square", "Transfer")),
        *(f"neurobust.data.{name}" for name in ("Npz", "augmentation.Augmentation")),
        *(f"opl.{name}" for name in ("AKOrN", "AKOrNClassifier", "DynamicsPictures")),
    }
