"""Ctrl-C in `validate`, torchvision's data sets, and what differs on Windows."""

import builtins
import signal
from pathlib import Path

import pytest
import yaml

from neurobust.cli.reproduce import _words
from neurobust.cli.steps import Step
from tests.miniature import QUICK, record_of


def test_ctrl_c_leaves_a_marked_report_that_no_table_takes_for_finished(cli, data_root, monkeypatch):
    monkeypatch.setattr("neurobust.attacks.Square.perturb", lambda *_: signal.raise_signal(signal.SIGINT))
    attacks = "{a: {class_path: neurobust.attacks.FGSM}, b: {class_path: neurobust.attacks.Square}}"
    quiet = "trainer: {enable_progress_bar: false}"  # or the estimate's trial of Square might take the signal
    Path("own.yaml").write_text(f"robustness: {{attacks: {attacks}}}\n{quiet}")
    step = Step(
        Path("runs"), "validate", ("validate", "--ckpt_path=cnn-mnist", f"--data.root={data_root}", "-c=own.yaml")
    )
    with pytest.raises(SystemExit):
        cli(*step.arguments)
    (record,) = (record_of(path.parent) for path in step.folder.glob("*/report.json"))
    assert (record["stopped"], [row["name"] for row in record["attacks"]], step.done) == ("interrupted", ["a"], False)


def test_a_torchvision_data_set_has_both_splits_and_a_limit_skips_the_models_own_pass(cli, tmp_path, capsys):
    from tests.miniature import idx, pixels

    (raw := tmp_path / "FashionMNIST" / "raw").mkdir(parents=True)
    for name, count in (("train", 6), ("t10k", 4)):
        (raw / f"{name}-images-idx3-ubyte").write_bytes(idx(pixels(count, 28, 28)))
        (raw / f"{name}-labels-idx1-ubyte").write_bytes(idx(pixels(count) % 10))
    Path("data.yaml").write_text("data: {class_path: torchvision.datasets.FashionMNIST, init_args: {root: .}}")
    record = record_of(cli("validate", "--ckpt_path=cnn-mnist", "-c=data.yaml", *QUICK, "--robustness.time_limit=99"))
    assert (record["data"]["name"], record["data"]["split"], record["unlabelled"]) == ("FashionMNIST", "test", 6)
    assert "val/robust_accuracy" in cli.output and "val/loss" not in cli.output


def test_the_config_is_utf8_in_any_locale(cli, data_root, monkeypatch):
    def in_cp1252(file, mode="r", *args, real=builtins.open, **settings):
        return real(file, mode, *args, **({"encoding": "cp1252"} if mode == "w" and not args else {}) | settings)

    monkeypatch.setattr(builtins, "open", in_cp1252)
    folder = cli("validate", "--ckpt_path=cnn-mnist", "--data.root", data_root, *QUICK, "--robustness.name=é 猫")
    assert yaml.safe_load((folder / "config.yaml").read_text("utf-8"))["robustness"]["name"] == "é 猫"


def test_reproduce_keeps_backslashes():
    assert _words("fit", r"""-c C:\runs\#1.yaml --x "D:\my data\" 'a b'""") == [
        *("-c", r"C:\runs\#1.yaml", "--x", "D:\\my data\\", "a b")
    ]
