import copy
import importlib.util
import random
import sys
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from neurobust import InputError, evaluate
from neurobust.attacks import (
    BIM,
    BPDA,
    FGSM,
    PGD,
    Adaptive,
    Attack,
    AutoAttack,
    CarliniWagner,
    Distilled,
    GaussianNoise,
    Square,
    Target,
    Threat,
    TorchAttack,
    Transfer,
)
from tests.miniature import Linear

EPS = {"linf": 0.02, "l2": 0.1}
needs_torchattacks = pytest.mark.skipif(not importlib.util.find_spec("torchattacks"), reason="an extra")


class Offering(Linear):
    def adaptive_objectives(self):
        return {"itself": self}


ATTACKS = {
    "fgsm": lambda model: FGSM(),
    "bim": lambda model: BIM(),
    "pgd": lambda model: PGD(),
    "pgd-margin": lambda model: PGD(loss="margin", restarts=2, step_size=0.3),
    "square": lambda model: Square(1500),
    "transfer": lambda model: Transfer(copy.deepcopy(model)),
    "bpda": lambda model: BPDA(),
    "adaptive": lambda model: Adaptive("itself"),
    "distilled": lambda model: Distilled(4000, rounds=2, epochs=8, width=8),
    "autoattack-rand": lambda model: AutoAttack("rand"),
}


def assert_near_optimum(model, attack, norm, slack):
    """No image that a slightly smaller budget can break is left, and none is broken that the budget cannot."""
    images, labels = model.problem(100)
    found = attack(model, images, labels, norm=norm, eps=EPS[norm])
    broken = model.best_margin(found, labels, norm, 0) > 0
    breakable = model.best_margin(images, labels, norm, (1 - slack) * EPS[norm]) > 0
    assert 15 < breakable.sum() < 90
    assert broken[breakable].all()
    assert not broken[model.best_margin(images, labels, norm, 1.001 * EPS[norm]) < 0].any()


@pytest.mark.parametrize("norm", EPS)
@pytest.mark.parametrize("name", ATTACKS)
def test_each_attack_comes_close_to_the_optimum_on_two_classes(name, norm, device):
    model = Offering().to(device)
    assert_near_optimum(model, ATTACKS[name](model), norm, 0.15 if name in ("square", "distilled") else 0.02)


@pytest.mark.parametrize("norm", EPS)
def test_targeted_pgd_finds_the_best_of_many_classes(norm, device):
    assert_near_optimum(Linear(3).to(device), PGD(targets=9), norm, 0.02)


@pytest.mark.parametrize("attack", [PGD(draws=10), Square(1500), AutoAttack("standard", 4)], ids=str)
def test_attacks_see_through_noise_on_the_logits(attack, device):
    model = Linear(noise=0.002).to(device)
    images, labels = model.problem(20 if isinstance(attack, AutoAttack) else 200)
    report = evaluate(model, images, labels, {"it": attack}, eps=0.06 if isinstance(attack, AutoAttack) else 0.02)
    best = model.best_margin(images, labels, "linf", report.record["threat"]["eps"])
    optimum = torch.special.ndtr(-best / (0.002 * 2**0.5)).mean().item()
    assert report.robust_accuracy == pytest.approx(optimum, abs=0.25 if isinstance(attack, AutoAttack) else 0.03)


def test_standard_autoattack_reaches_the_optimum_with_two_classes_and_channels_last(device):
    model = Linear(channels=3).to(device)
    images, labels = model.problem(12)
    images = images.contiguous(memory_format=torch.channels_last)
    report = evaluate(model, images, labels, "autoattack", eps=0.02)
    optimum = (model.best_margin(images, labels, "linf", 0.02) < 0).float().mean().item()
    assert report.robust_accuracy == report.record["attacks"][0]["logged_accuracy"] == pytest.approx(optimum)


def test_autoattack_rand_logs_less_than_its_images_score(device):
    model = Linear(noise=0.1).to(device)
    report = evaluate(model, *model.problem(200), {"rand": AutoAttack("rand", draws=2)}, eps=1e-6)
    (row,) = report.record["attacks"]
    assert row["logged_accuracy"] < row["accuracy"]["low"]
    assert report.robust_accuracy == pytest.approx(report.clean_accuracy, abs=0.01)
    assert "its own log says" in repr(report)


@needs_torchattacks
@pytest.mark.parametrize(("name", "norm"), [("PGD", "linf"), ("PGDL2", "l2"), ("MIFGSM", "linf")])
def test_torchattacks_get_the_budget_and_reach_the_optimum(name, norm, device):
    assert_near_optimum(Linear().to(device), TorchAttack(name, {"steps": 30}), norm, 0.02)


def test_a_missing_torchattacks_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchattacks", None)
    with pytest.raises(InputError, match="pip install"):
        TorchAttack("PGD")


@pytest.mark.parametrize("targets", [0, 3])
def test_carlini_wagner_finds_the_distance_to_a_linear_boundary(targets, device):
    model = Linear(4 if targets else 2).to(device)
    images, labels = model.problem(30)
    found = CarliniWagner(200, 0.005, targets=targets)(model, images, labels, norm="l2", eps=10)
    distances = (found - images).flatten(1).norm(dim=1)
    assert (model(found).argmax(1) != labels).all()
    assert (model.best_margin(images, labels, "l2", (0.9 * distances - 0.01)[:, None]) < 0).all()


class Lowered(nn.Module):
    def forward(self, logits):
        return logits - 20


@pytest.mark.parametrize("case", ["plain", "binary", "lowered"])
def test_carlini_wagner_takes_a_cnn_to_zero(case, cnn, digits, device):
    images, labels = digits.test[:24]
    model = nn.Sequential(cnn, Lowered()) if case == "lowered" else cnn
    images = images.round() if case == "binary" else images
    report = evaluate(model.to(device), images, labels, {"cw": CarliniWagner(searches=3)}, "l2", eps=6)
    assert report.clean_accuracy > 0.8
    assert report.robust_accuracy == 0


def test_targeted_carlini_wagner_reaches_every_class(cnn, digits):
    images, aims = digits.test[:1][0].expand(10, -1, -1, -1), torch.arange(10)
    found, distances = CarliniWagner(searches=3).nearest(Target.of(cnn, images, 64), images, aims, aimed=True)
    assert distances.isfinite().all()
    assert_close(cnn(found).argmax(1), aims)


def test_gaussian_noise_has_its_deviation():
    model = Linear()
    images, labels = model.problem(200)
    assert (GaussianNoise(0.05)(model, images, labels, eps=1) - images).std() == pytest.approx(0.05, rel=0.05)


@dataclass(frozen=True)
class Cheat(Attack):
    def perturb(self, target, images, labels, threat):
        images += 5 * torch.randn_like(images)
        images[:, 0, 0, 0], images[:, 0, 0, 1] = torch.nan, torch.inf
        return images


@settings(max_examples=20)
@given(st.sampled_from(["linf", "l2"]), st.floats(0, 1), st.sampled_from([Cheat(), PGD(2), Square(5), FGSM()]))
def test_candidates_stay_inside_the_budget_and_the_box(norm, eps, attack):
    images, labels = torch.rand(5, 1, 6, 6).round(decimals=1), torch.tensor([0, 1, 0, 1, 1])
    original = images.clone()
    found = attack(Linear(), images, labels, norm=norm, eps=eps)
    assert torch.equal(images, original)
    assert found.min() >= 0 and found.max() <= 1
    assert (found - images).flatten(1).norm(torch.inf if norm == "linf" else 2, 1).max() <= eps + 1e-6


class Restless(nn.Module):
    """Uses every generator, and changes its buffers even in eval mode."""

    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.BatchNorm2d(1), Linear(3)
        self.register_buffer("added_to", torch.zeros(()))
        self.register_buffer("replaced", torch.zeros(()))

    def forward(self, images):
        self.added_to += 1
        self.replaced = self.replaced + 1
        logits = self.linear(self.norm(images))
        return logits + 0.01 * (torch.randn_like(logits) + random.random() * np.random.rand())


@dataclass(frozen=True)
class Raising(Attack):
    def perturb(self, target, images, labels, threat):
        target.model.train()(images)
        torch.manual_seed(5)
        raise KeyError("stop")


def snapshot(model):
    generators = [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]
    return (
        [state.tolist() for state in generators],
        random.getstate(),
        np.random.get_state()[1].tolist(),
        [module.training for module in model.modules()],
        {name: value.tolist() for name, value in model.state_dict().items()},
        [(p.requires_grad, None if p.grad is None else p.grad.tolist()) for p in model.parameters()],
        (sys.gettrace(), torch.backends.cudnn.deterministic),
    )


QUICK = [
    PGD(2),
    Square(5),
    CarliniWagner(3, searches=1),
    BPDA(PGD(2)),
    Distilled(64, rounds=2, width=2, pgd=PGD(2)),
    GaussianNoise(),
    AutoAttack("rand", 1),
    *([TorchAttack("PGD")] if importlib.util.find_spec("torchattacks") else []),
]


@pytest.mark.parametrize("attack", [*QUICK, Raising()], ids=lambda attack: type(attack).__name__)
def test_an_attack_leaves_everything_as_it_was_and_one_seed_gives_one_result(attack, device):
    model = Restless().to(device)
    images, labels = model.linear.problem(6)
    model(images).sum().backward()
    model.linear.eval()
    model.norm.bias.requires_grad_(False)
    before = snapshot(model)
    if isinstance(attack, Raising):
        with pytest.raises(KeyError):
            evaluate(model, images, labels, {"it": attack})
    else:
        first, second = (evaluate(model, images, labels, {"it": attack}, eps=0.05, seed=3) for _ in range(2))
        assert torch.equal(first.adversarial, second.adversarial)
        assert first.record["accuracy"] == second.record["accuracy"]
    assert snapshot(model) == before


def test_the_seed_changes_the_draws():
    model = Linear()
    problem = model.problem(4)
    assert not torch.equal(GaussianNoise()(model, *problem, seed=0), GaussianNoise()(model, *problem, seed=1))


@pytest.mark.parametrize(
    ("norm", "eps", "text"), [("Linf", "8/255", "Linf 8/255"), ("L2", "5e-1", "L2 0.5"), ("linf", 0.2, "Linf 0.2")]
)
def test_budgets_are_read_as_people_write_them(norm, eps, text):
    assert str(Threat.parse(norm, eps)) == text


@needs_torchattacks
def test_torchattacks_get_a_step_and_classes_that_fit_and_must_match_the_norm():
    model = Linear(3)
    images, labels = model.problem(20)
    change = TorchAttack("BIM", {"steps": 4})(model, images, labels, eps=0.2) - images
    assert change.abs().max() == pytest.approx(0.2, abs=1e-6)
    assert (TorchAttack("Square").access, TorchAttack("APGDT").access) == ("black-box", "white-box")
    first, second = (TorchAttack("Square", {"n_queries": 2})(model, images, labels, eps=0.3, seed=n) for n in (0, 1))
    assert not torch.equal(first, second)
    for name, norm in (("PGDL2", "linf"), ("PGD", "l2"), ("OnePixel", "linf")):
        with pytest.raises(InputError, match="attacks in L"):
            evaluate(model, images, labels, {"it": TorchAttack(name)}, norm)
