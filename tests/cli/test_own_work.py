"""Runs the examples of docs/data.md, and the attack of docs/extending.md, as they are written, but briefly."""

import re
import runpy
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from neurobust.data import ImageFolder
from tests.miniature import QUICK, pixels, record_of
from tests.paths import ROOT

PAGE = (ROOT / "docs" / "data.md").read_text(encoding="utf-8")
EXTENDING = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
FILES = re.findall(r"```(?:python|yaml)\n# (\S+)\n(.*?)```", PAGE + EXTENDING, re.DOTALL)
ATTACK_WEIGHTS, FIT, VALIDATE, *_ = re.findall("^neurobust (.*)", PAGE.replace("\\\n", ""), re.MULTILINE)


@pytest.fixture(autouse=True)
def project(cli, tmp_path, monkeypatch):
    """The page's files in the current folder, and a home folder elsewhere."""
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "chez Zoé").mkdir()
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "chez Zoé"))
    for name, text in FILES:
        Path(name).write_text(text)
    yield
    for name, _ in FILES:
        sys.modules.pop(Path(name).stem, None)


def test_own_weights_are_scored_on_own_pictures_under_the_home_folder(cli):
    net = runpy.run_path("my_nets.py")["Net"](8, 2)
    for layer in (net.features[0], net.head):
        torch.nn.init.constant_(layer.weight, 0.1)
    net.head.weight.data[1], net.head.bias.data = 0, torch.tensor([0.0, 1.0])  # bright pictures are class 0
    torch.save({"net": net.state_dict(), "epoch": 3}, Path.home() / "net.pt")
    for name, shade in (("été clair", 255), ("nuit", 0)):
        (folder := Path.home() / "photos" / name).mkdir(parents=True)
        for side, mode, file in ((20, "L", "a.JPG"), (50, "RGBA", "b é.png")):
            Image.new("L", (side, 40), shade).convert(mode).save(folder / file)
    Path.home().joinpath("own.yaml").write_text("robustness: {effort: 0.02, resume_dir: ~/work}")
    words = [f"~/{word}" if word in ("net.pt", "photos") else word for word in shlex.split(ATTACK_WEIGHTS)]
    words += ["--data.test_only", "true", "--data.class_names", "[été clair, nuit]"]
    run = cli(*words, "-c", "~/own.yaml", "--trainer.default_root_dir=~/runs")
    record = record_of(run)
    assert (record["data"]["images"], record["accuracy"]["expected"]["clean"]["value"]) == (4, 1)
    assert run.parent == Path.home() / "runs"
    assert (Path.home() / "work").is_dir()


def test_an_own_network_is_trained_and_meets_an_own_attack(cli):
    np.savez("own.npz", train_x=pixels(40, 8, 8, 3), train_y=np.arange(40) % 3)
    run = cli(*shlex.split(FIT), "--trainer.max_epochs", 1)
    validate = shlex.split(VALIDATE.replace("RUN", run.name))
    assert record_of(cli(*validate, *QUICK))["class_names"] == ["0", "1", "2"]
    mine, pgd = record_of(cli(*validate, "-c", "mine.yaml"))["attacks"]
    assert (mine["name"], mine["backward"], pgd["name"]) == ("mine", 5 * 4, "pgd")


def test_pictures_that_do_not_fit_the_model_end_in_a_message(cli, capsys):
    torch.save(runpy.run_path("my_nets.py")["Net"](8, 2).state_dict(), "net.pt")
    np.savez("grey.npz", test_x=pixels(4, 8, 8), test_y=np.arange(4) % 2)
    with pytest.raises(SystemExit, match="2"):
        cli(*shlex.split(ATTACK_WEIGHTS.partition("--data")[0]), "--data", "Npz", "--data.root", "grey.npz")
    assert "The model fails on images of shape (4, 1, 8, 8)" in capsys.readouterr().err


@pytest.mark.parametrize("place", ["val", "val/images"])
def test_a_val_folder_that_is_not_sorted_into_the_classes_is_passed_over(place, tmp_path):
    for folder in ("train/cat", "train/dog", place):
        (tmp_path / folder).mkdir(parents=True)
        Image.new("L", (8, 8)).save(tmp_path / folder / "one.png")
    assert ImageFolder(tmp_path).contents.test is None


def test_pictures_that_a_checkpoint_was_trained_on_cannot_become_its_test_images(cli):
    for number in range(20):
        Path("flat", str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), number).save(f"flat/{number % 2}/{number}.png")
    run = cli(
        "fit", "-c", "baseline/fc-mnist", "--data", "ImageFolder", "--data.root", "flat", "--trainer.max_steps", 1
    )
    refusal = cli.fails("validate", "--ckpt_path", run / "last.ckpt", "--data.test_only", "true")
    assert "cannot all be test images" in refusal
