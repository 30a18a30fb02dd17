"""Runs the norm, the attack and the defence of docs/extending.md as they are written, and an attack for that norm."""

import importlib
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import neurobust
from neurobust.assets import MNIST_SAMPLE
from neurobust.attacks import losses
from neurobust.attacks.adversary import Adversary
from neurobust.threats import L2
from tests.miniature import QUICK, Linear, record_of
from tests.paths import ROOT

PAGE = (ROOT / "docs" / "extending.md").read_text(encoding="utf-8")
FILES = re.findall(r"```(?:python|yaml)\n# (\S+)\n(.*?)```", PAGE, re.DOTALL)
GREEDY = '''from dataclasses import dataclass

import torch

from my_norms import L1
from neurobust.attacks import Attack, losses


@dataclass(frozen=True)
class GreedyPixels(Attack):
    """Spends the budget in equal parts, each on the pixel that gains most and still has room to move."""

    norms = (L1,)
    steps: int = 20

    def perturb(self, target, images, labels, threat):
        found, part = images, threat.eps / self.steps
        for _ in range(self.steps):
            _, gradient = target.gradient(found, losses.untargeted(labels), draws=4)
            room = torch.where(gradient > 0, 1 - found, found).clamp_max(part)
            found = threat.project(found + part * threat.steepest(gradient * room), images)
        return found
'''
FILES += [("greedy.py", GREEDY), ("greedy.yaml", "robustness: {attacks: {greedy: {class_path: greedy.GreedyPixels}}}")]
FIT, VALIDATE, FLOPS = re.findall("^neurobust (.*)", PAGE, re.MULTILINE)


@pytest.fixture(autouse=True)
def project(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name, text in FILES:
        Path(name).write_text(text)
    yield
    for name, _ in FILES:
        sys.modules.pop(Path(name).stem, None)


def test_the_defence_trains_and_falls_to_the_attack_within_the_norm(cli, digits):
    images, labels = digits.test[:40]
    np.savez("own.npz", **{**np.load(MNIST_SAMPLE), "test_x": images, "test_y": labels})
    run = cli(*shlex.split(FIT), "--data", "Npz", "--data.root", "own.npz", "--data.held_out", 400)
    lines = (VALIDATE.replace("mine.yaml", "greedy.yaml"), FLOPS)
    validate, flops = (shlex.split(line.replace("RUN", run.name)) for line in lines)
    folder = cli(*validate, "--robustness.draws", 4)
    report, record = neurobust.Report.load(folder), record_of(folder)
    assert (record["threat"]["text"], record["model"]["training_cost"]["images"]) == ("L1 10", 9600)
    assert report.clean_accuracy > 0.85 and record["attacks"][0]["accuracy"]["value"] < report.clean_accuracy - 0.1
    found = torch.as_tensor(np.load(folder / "adversarial.npz")["test_x"])
    nearest = torch.cdist(found.flatten(1), images.flatten(1), p=1).amin(1)
    assert nearest.max().item() == pytest.approx(10, abs=1e-3)

    cli(*flops)
    first, rest = 28 * 28 * 25 * 5, 14 * 14 * 25 * 5 * 10 + 490 * 32 + 32 * 10
    assert cli.output.split()[-1] == f"{9600 * 2 * (2 * first + 3 * rest):.3e}"
    assert "supports the norms L1, not Linf" in cli.fails(*validate, "--robustness.norm", "linf")


def test_the_norm_and_the_attack_reach_the_closed_form_of_a_linear_model(tmp_path):
    sys.path.append(str(tmp_path))
    attacks, net = importlib.import_module("greedy"), Linear()
    images, labels = net.problem(20)
    best = losses.margin(net(images), labels) + 0.2 * (net.linear.weight[0] - net.linear.weight[1]).abs().max()
    found = attacks.GreedyPixels()(net, images, labels, norm=attacks.L1(), eps=0.2)
    assert_close(losses.margin(net(found), labels), best, rtol=0, atol=1e-5)


def test_an_adversarys_norm_survives_a_checkpoint_and_a_users_needs_trust(fit, cli):
    ours, theirs = (fit("baseline/fc-mnist", "--model.adversary.norm", name) for name in ("L2", "my_norms.L1"))
    assert neurobust.load(ours / "last.ckpt").adversary == Adversary(L2())
    resume = ["fit", "--ckpt_path", theirs / "last.ckpt", "--trainer.max_epochs", 2]
    assert "--trust my_norms.L1" in cli.fails(*resume)
    resumed = cli(*resume, "--trust", "my_norms.L1") / "last.ckpt"
    assert neurobust.load(resumed, trust=["my_norms.L1"]).adversary.norm == sys.modules["my_norms"].L1()
    report = record_of(cli("validate", "--ckpt_path", resumed, "--robustness.norm=my_norms.L1", *QUICK))
    assert report["threat"]["norm"] == "l1"
