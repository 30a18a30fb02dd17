"""The quicker ways in which a search may run a model, and what keeps them from changing a result."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from neurobust import evaluate
from neurobust.attacks import Target, losses, precision
from neurobust.attacks.adversary import Adversary
from neurobust.runtime import devices
from tests.inspection.test_repairs import Behind
from tests.miniature import Linear


def colour_net():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(64, 3)).eval()


def misread(x):
    return x.as_strided(x.shape, (108, 36, 6, 1))


@pytest.mark.parametrize(
    ("function", "takes"),
    [
        (lambda x: x, True),
        (lambda x: x + torch.randn_like(x), True),
        (lambda x: x.view(len(x), -1).view(x.shape), False),
        (misread, False),
        (lambda x: misread(x) + 0.01 * torch.randn_like(x), False),
    ],
)
def test_images_go_in_channels_last_only_if_that_changes_no_answer(function, takes):
    assert Target.of(Behind(function, colour_net()), torch.rand(4, 3, 6, 6), 8).habits.channels_last == takes


def test_a_deterministic_model_is_scored_as_its_user_calls_it():
    net, images, layouts = colour_net(), torch.rand(4, 3, 6, 6, requires_grad=True), []
    target = Target.of(net, images.detach(), 8)
    (expected,) = torch.autograd.grad(net(images)[:, 0].sum(), images)
    net.register_forward_pre_hook(lambda _, inputs: layouts.append(inputs[0].is_contiguous()))
    assert_close(target.gradient(images.detach(), lambda logits, index: logits[:, 0])[1], expected)
    target.logits(images.detach())
    assert layouts == [False, True]


@pytest.fixture
def any_bfloat16(monkeypatch):
    monkeypatch.setattr(precision, "_LEAST_PRODUCTS", 0)
    for module in (precision, devices):
        monkeypatch.setattr(module, "has_bfloat16", lambda device: True)


class Cancelling(Linear):
    """Its logits are a small difference of large numbers."""

    def forward(self, images):
        return super().forward(images + 300) - super().forward(torch.full_like(images, 300))


class Insisting(Linear):
    def forward(self, images):
        logits = super().forward(images)
        assert logits.dtype == torch.float32
        return logits


@pytest.mark.parametrize(("net", "survives"), [(Linear(3), True), (Cancelling(3), False), (Insisting(3), False)])
def test_bfloat16_is_used_only_where_the_model_survives_it(net, survives, any_bfloat16):
    images, labels = net.problem(16)
    assert precision.survives_bfloat16(Target.of(net, images, 16), images, labels) == survives


def test_the_rounding_error_bounds_that_of_the_margins(any_bfloat16):
    net = Linear(3)
    images, labels = net.problem(64)
    rough = replace(exact := Target.of(net, images, 64), bfloat16=True)
    errors = (losses.margin(rough.logits(images), labels) - losses.margin(exact.logits(images), labels)).abs()
    assert precision.rounding_error(exact, images) == 0
    assert 0 < errors.quantile(0.9) < precision.rounding_error(rough, images) < 10 * errors.max()


def test_an_audit_that_searches_in_bfloat16_reaches_the_closed_form(any_bfloat16, device):
    net = Linear()
    images, labels = net.problem(200)
    exact = (net.best_margin(images, labels, "linf", 0.03) < 0).double().mean()
    report = evaluate(net.to(device), images, labels, eps=0.03, progress=False)
    assert any(row["settings"]["init_args"].get("bfloat16") for row in report.record["attacks"])
    assert report.robust_accuracy == pytest.approx(exact)


def test_the_adversary_races_as_seldom_on_half_precision_weights(monkeypatch):
    races, net, adversary = [], Linear(3), Adversary(steps=1)
    images, labels = net.problem(4)
    monkeypatch.setattr("neurobust.attacks.race.race", lambda *_, **__: races.append(1) or [])
    for _ in range(5):
        adversary(net.bfloat16(), images, labels)
    assert len(races) == 2
