"""Attacks on hard steps and hard choices, against exhaustive search and closed forms."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from neurobust import InputError, evaluate
from neurobust.attacks import BPDA, PGD, BranchSearch, Choice, PixelFlips, Target
from neurobust.inspection.hard_step import HardStep, find_hard_step
from tests.miniature import Linear


class Behind(nn.Module):
    """A function of the pixels, taken inline, and then a linear model that never sees an image's shape."""

    def __init__(self, step, classes=2):
        super().__init__()
        self.step, self.linear = step, Linear(classes).linear

    def forward(self, images):
        return self.linear(self.step(images.flatten(1)) - 0.5)


def threshold(x):
    return (x > 0.5).float()


def without_gradient(x):
    with torch.no_grad():
        return threshold(x)


STEPS = {
    "threshold": threshold,
    "straight-through": lambda x: x + (threshold(x) - x).detach(),
    "no_grad": without_gradient,
    "rounding": lambda x: (255 * x).round() / 255,
    "in place": lambda x: x.mul_(7).floor_().div_(7),
    "numpy": lambda x: torch.from_numpy(x.detach().cpu().numpy().round()).to(x),
    "steep": lambda x: (1e4 * (x - 0.5)).sigmoid(),
}
SMOOTH = {
    "plain": lambda x: x,
    "clipped": lambda x: (3 * x - 1).clamp(0, 1),
    "faint": lambda x: x / 1000,
    "noisy": lambda x: x + torch.randn_like(x),
    "with a constant": lambda x: x + torch.zeros_like(x),
}


@pytest.mark.parametrize("name", [*STEPS, *SMOOTH])
def test_a_hard_step_is_found_wherever_it_is_written_and_nowhere_else(name, device):
    images, model = torch.rand(5, 1, 6, 6, device=device), Behind({**STEPS, **SMOOTH}[name]).to(device)
    target = Target.of(model, images, 8)
    number = find_hard_step(target, images)
    assert (number is not None) == (name in STEPS)
    if name == "threshold":
        assert torch.equal(HardStep(target, number).output(images), threshold(images))


def test_a_hard_step_is_found_inside_a_compiled_model():
    images, model = torch.rand(5, 1, 6, 6), torch.compile(Behind(threshold), backend="eager", fullgraph=True)
    assert find_hard_step(Target.of(model, images, 8), images) is not None


def cheapest_break(model, image, label):
    """Tries every set of the pixels that are not 0 or 1. Flipping any other costs 0.5."""
    pixels = image.flatten()
    (grey,) = torch.where((pixels > 0) & (pixels < 1))
    sets = torch.tensor(list(itertools.product([0.0, 1.0], repeat=len(grey))))
    flipped = threshold(pixels).repeat(len(sets), 1)
    flipped[:, grey] = (flipped[:, grey] - sets).abs()
    costs = (sets * (pixels[grey] - 0.5)).norm(dim=1)
    return costs.masked_fill(model.linear(flipped - 0.5).argmax(1) == label, torch.inf).min()


def mostly_black_and_white(model, count):
    images = torch.rand(count, 36).round()
    images[:, :10] = 0.2 + 0.6 * torch.rand(count, 10)
    images = images.view(count, 1, 6, 6)
    return images, model(images).argmax(1)


@pytest.mark.parametrize("name", ["threshold", "straight-through", "no_grad"])
def test_pixel_flips_match_exhaustive_search_where_bpda_fails(name, device):
    model, eps = Behind(STEPS[name], classes=3), 0.25
    images, labels = mostly_black_and_white(model, 60)
    cheapest = torch.stack([cheapest_break(model, *pair) for pair in zip(images, labels, strict=True)])
    attacks = {"flips": PixelFlips(4), "bpda": BPDA(PGD(10))}
    flips, bpda = (each(model.to(device), images, labels, norm="l2", eps=eps).to(device) for each in attacks.values())
    broken, by_bpda = (model(found).argmax(1).cpu() != labels for found in (flips, bpda))
    assert 15 < (cheapest < 0.9 * eps).sum() < 55
    assert broken[cheapest < 0.9 * eps].all()
    assert not broken[cheapest > eps].any()
    assert by_bpda.sum() < broken.sum()


@settings(max_examples=8)
@given(st.integers(1, 9), st.floats(0.02, 0.3))
def test_pixel_flips_reach_the_linf_optimum_behind_rounding(levels, eps):
    torch.manual_seed(levels)
    model, images = Behind(lambda x: (levels * x).round() / levels), torch.rand(20, 1, 6, 6)
    labels = model(images).argmax(1)
    gaps = (model.linear.weight[1 - labels] - model.linear.weight[labels]).view_as(images)
    optimum = model((images + eps * gaps.sign()).clamp(0, 1))
    assert torch.equal(model(PixelFlips(2)(model, images, labels, eps=eps)).argmax(1), optimum.argmax(1))


class Routed(nn.Module):
    """A linear router picks one of four constant answers, so the gradient is zero everywhere."""

    def __init__(self):
        super().__init__()
        self.router, self.answers = Linear(4), nn.Parameter(torch.eye(2).repeat(2, 1))

    def forward(self, images):
        return self.answers[self.router(images).argmax(1)]

    def hard_choice(self):
        return Choice(self.router, lambda images, branch: self.answers[branch])


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.015), ("l2", 0.08)])
def test_branch_search_reaches_each_wrong_branch_that_is_within_reach(norm, eps, device):
    model = Routed().to(device)
    images, branch = model.router.problem(80)
    labels = branch % 2
    broken = model(BranchSearch(4, 2)(model, images, labels, norm=norm, eps=eps)).argmax(1) != labels
    weights, scores = model.router.linear.weight.detach(), model.router(images).detach()
    rows, surely, possibly = torch.arange(80, device=device), *torch.zeros(2, 80, dtype=torch.bool, device=device)
    for wrong in ((branch + 1) % 4, (branch + 3) % 4):
        gap = weights[wrong] - weights[branch]
        step = eps * (gap.sign() if norm == "linf" else gap / gap.norm(dim=1, keepdim=True))
        surely |= model(images + 0.9 * step.view_as(images)).argmax(1) != labels
        possibly |= scores[rows, wrong] - scores[rows, branch] + (gap * step).sum(1) > 0
    assert 15 < surely.sum() < 70
    assert broken[surely].all()
    assert not broken[~possibly].any()


@pytest.mark.parametrize(("model", "stage"), [(Routed, "Branch search"), (lambda: Behind(threshold), "Pixel flips")])
def test_the_audit_runs_a_discrete_attack_and_any_other_suite_warns_that_it_has_not(model, stage):
    model, images = model(), torch.rand(6, 1, 6, 6)
    problem = model, images, model(images).argmax(1)
    audited, plain = (evaluate(*problem, suite, "l2", 0.01, effort=0.01) for suite in ("audit", "pgd"))
    assert stage in [row["name"] for row in audited.record["attacks"]]
    assert any("hard step or choice" in warning for warning in plain.warnings)
    assert not any("hard step or choice" in warning for warning in audited.warnings)


@pytest.mark.parametrize(("attack", "message"), [(PixelFlips(), "no hard step"), (BranchSearch(), "hard_choice")])
def test_a_discrete_attack_refuses_a_model_with_nothing_hard(attack, message):
    model = Linear()
    with pytest.raises(InputError, match=message):
        attack(model, *model.problem(3))
