"""L1, targets, 8-bit images and least changes, against the closed forms of a linear model."""

import gzip
import io
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.optimize import linprog
from torch.testing import assert_close
from zoo import HONEST

from neurobust import InputError, Report, evaluate
from neurobust.attacks import PGD, Attack, AutoAttack, CarliniWagner, Square, Transfer
from neurobust.threats import L2
from tests.inspection.test_repairs import Behind
from tests.miniature import Linear
from tests.paths import SHARED

DUAL = {"linf": 1, "l2": 2, "l1": torch.inf}


def least_changes(net, images, labels, norm):
    """Valid while no pixel reaches 0 or 1."""
    gaps = (net.linear.weight - net.linear.weight[labels, None]).detach().cpu()
    sizes = -(gaps * (images.cpu() - 0.5).flatten(1)[:, None]).sum(2) / gaps.norm(DUAL[norm], 2)
    return sizes.nan_to_num(torch.inf).amin(1)


def best_in_l1(net, images, labels, eps):
    """The budget goes to the steepest pixels in turn, each as far as the box allows."""
    gaps, pixels = (net.linear.weight - net.linear.weight[labels, None]).detach(), images.flatten(1)[:, None]
    slopes, order = gaps.abs().sort(2, descending=True)
    room = torch.where(gaps > 0, 1 - pixels, pixels).gather(2, order)
    moves = (eps - (room.cumsum(2) - room)).clamp_min(0).minimum(room)
    margins = (gaps * (pixels - 0.5)).sum(2) + (slopes * moves).sum(2)
    return margins.scatter(1, labels[:, None], -torch.inf).amax(1)


@pytest.mark.parametrize(("scale", "eps"), [(1, 0.25), (3, 0.8)])
@pytest.mark.parametrize("hidden", [False, True])
def test_the_audit_in_l1_reaches_the_closed_form(scale, eps, hidden, device):
    net = Linear(3).to(device)
    images = (0.5 + scale * (net.problem(100)[0] - 0.5)).clamp(0, 1)
    labels = net(images).argmax(1)
    report = evaluate(
        Behind(torch.Tensor.detach, net) if hidden else net, images, labels, norm="l1", eps=eps, effort=0.3
    )
    exact = (best_in_l1(net, images, labels, eps) < 0).double().mean().item()
    assert 0.05 < exact < 0.9 and report.robust_accuracy == pytest.approx(exact)
    assert bool(report.findings) == hidden


def test_square_in_l1_gets_most_of_the_way(device):
    net = Linear().to(device)
    images, labels = net.problem(40)
    report = evaluate(net, images, labels, {"it": Square(400)}, "l1", 0.6)
    assert report.robust_accuracy <= (best_in_l1(net, images, labels, 0.8 * 0.6) < 0).double().mean() < 0.9


def reachable(net, images, targets, eps):
    """By a linear programme: the largest lead over all other classes that the target can be given in Linf."""
    weight, leads = net.linear.weight.detach().cpu().numpy(), []
    for image, target in zip((images - 0.5).flatten(1).cpu().numpy(), targets.tolist(), strict=True):
        rows = np.delete(weight - weight[target], target, 0)
        bounds = [(-eps, eps)] * 36 + [(None, None)]
        leads.append(-linprog([0] * 36 + [-1], np.c_[rows, np.ones(len(rows))], -rows @ image, bounds=bounds).fun)
    return torch.tensor(leads)


@pytest.mark.parametrize("function", [torch.clone, torch.Tensor.detach])
def test_a_targeted_audit_reaches_the_linear_programme(function, device):
    net = Linear(6).to(device)
    images, labels = net.problem(80)
    report = evaluate(Behind(function, net), images, labels, eps=0.04, targets=(targets := (labels + 1) % 6))
    nearly, exact = ((reachable(net, images, targets, eps) > 0).double().mean() for eps in (0.98 * 0.04, 0.04))
    assert 0.2 < nearly <= report.target_success <= exact < 0.9
    assert report.robust_accuracy == pytest.approx(
        (net(report.adversarial.to(device)).argmax(1) == labels).double().mean().item()
    )
    assert report.typed.attacks[-1].accuracy.value == report.robust_accuracy


@pytest.mark.parametrize(
    "attack", [PGD(40), PGD(targets=2), Square(600), CarliniWagner(30, searches=3), "transfer"], ids=str
)
def test_a_named_attack_aims_at_one_class_for_all(attack):
    net = Linear(4)
    images, labels = net.problem(30)
    attack = Transfer(net, PGD(40, targets=1)) if attack == "transfer" else attack
    report = evaluate(net, images, labels, {"it": attack}, eps=0.15, targets=2, noise_sweep=[0])
    assert report.target_success > 0.9 and (labels == 2).double().mean() < 0.5
    assert report.typed.curves["noise"][0].accuracy.value == 1


def test_target_success_on_a_random_model_is_the_share_of_its_draws():
    net = Linear(noise=0.05)
    images, labels = net.problem(200)
    report = evaluate(net, images, labels, eps=0.02, targets=1 - labels, effort=0.3)
    expected = torch.special.ndtr(net.best_margin(images, labels, "linf", 0.02) / (0.05 * 2**0.5)).mean().item()
    assert report.target_success == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"targets": 3}, "the model has 3 classes"),
        ({"targets": [0, 1]}, "one for each image"),
        ({"targets": "cat"}, "numbers of classes"),
        ({"targets": 0, "attacks": {"it": AutoAttack()}}, "AutoAttack cannot aim"),
        ({"targets": 0, "attacks": {"it": Attack()}}, "Attack cannot aim"),
        ({"quantize": True, "norm": "l1", "eps": 0.01}, "Round them first"),
    ],
)
def test_a_threat_that_cannot_be_run_is_refused(settings, message):
    net = Linear(3)
    with pytest.raises(InputError, match=message):
        evaluate(net, *net.problem(4), **settings)


def through_png(images):
    def saved(pixels):
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        return np.asarray(Image.open(file))

    return torch.tensor(np.stack([saved(each) for each in (255 * images[:, 0]).round().byte().numpy()]))[:, None] / 255


@pytest.mark.parametrize("attacks", ["audit", "minimal", {"it": Square(100)}], ids=str)
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.01), ("l2", 0.06), ("l1", 0.3)])
@pytest.mark.parametrize("in_8_bits", [False, True])
def test_quantized_images_survive_a_file(attacks, norm, eps, in_8_bits):
    net = Linear(3)
    images, labels = net.problem(24)
    images, labels[0] = through_png(images) if in_8_bits else images, (labels[0] + 1) % 3
    report = evaluate(net, images, labels, attacks, norm, eps, quantize=True, effort=0.3)
    assert_close(through_png(report.adversarial), report.adversarial, atol=1e-6, rtol=0)
    assert net(through_png(report.adversarial)).argmax(1).tolist() == report.per_image["adversarial_prediction"]
    assert attacks == "minimal" or max(report.per_image["distance"]) <= eps + 1e-5


def test_a_quantized_audit_reaches_the_closed_form_at_the_whole_levels_in_its_budget(device):
    net = Linear(3).to(device)
    images = (255 * net.problem(200)[0]).round() / 255
    labels = net(images).argmax(1)
    report = evaluate(net, images, labels, eps=3.9 / 255, quantize=True)
    assert report.robust_accuracy == pytest.approx(
        (net.best_margin(images, labels, "linf", 3 / 255) < 0).double().mean().item()
    )


@dataclass(frozen=True)
class OwnNorm(L2):
    takes_budgets = False

    def project(self, candidates, images, eps):
        return super().project(candidates, images, float(eps))


@pytest.mark.parametrize(
    ("norm", "function"),
    [*((norm, torch.clone) for norm in DUAL), ("linf", torch.Tensor.detach), (OwnNorm(), torch.clone)],
)
def test_least_changes_reach_the_closed_form(norm, function, device):
    net = Linear(5).to(device)
    images = 0.5 + 0.3 * (net.problem(24)[0] - 0.5)
    labels = net(images).argmax(1)
    exact = least_changes(net, images, labels, norm if norm in DUAL else "l2")
    exact[0], labels[0] = 0, (labels[0] + 1) % 5
    report = evaluate(Behind(function, net), images, labels, "minimal", norm, eps := 1.05 * float(exact.median()))
    found = torch.tensor(report.per_image["distance"])
    assert (found >= exact).all() and (found <= 1.02 * exact + 1e-5).all()
    assert report.robust_accuracy == pytest.approx((found > eps).double().mean().item())
    assert (net(report.adversarial.to(device)).argmax(1) != labels).all()
    assert report.accuracy_by_budget[-1] == (pytest.approx(float(found.max())), 0)


def test_the_least_change_toward_a_target_reaches_the_linear_programme():
    net = Linear(4)
    images, labels = net.problem(20)
    report = evaluate(net, images, labels, "minimal", targets=(targets := (labels + 1) % 4))
    for image, target, size in zip(images, targets, report.per_image["distance"], strict=True):
        less, just = (reachable(net, image[None], target[None], share * size) for share in (0.98, 1))
        assert less < 0 < just


def test_a_random_models_least_change_is_where_half_its_draws_are_wrong():
    net = Linear(noise=0.01)
    images, labels = net.problem(40)
    report = evaluate(net, images, labels, "minimal", eps=0.02, eps_sweep=[0.01])
    assert_close(
        torch.tensor(report.per_image["distance"]), least_changes(net, images, labels, "linf"), atol=0.004, rtol=0
    )
    expected = torch.special.ndtr(-net.best_margin(images, labels, "linf", 0.02) / (0.01 * 2**0.5)).mean().item()
    assert report.robust_accuracy == pytest.approx(expected, abs=0.04)


def test_a_model_with_no_slope_at_all_gets_a_least_change_from_the_other_images_or_none():
    def votes(images):
        return torch.tensor([[1.0, 0.0] if np.mean(each) < 0.9 else [0.0, 1.0] for each in images.tolist()])

    images = torch.tensor([0.1, 1.0]).view(2, 1, 1, 1).repeat(1, 1, 6, 6)
    assert evaluate(votes, images, [0, 1], "minimal", effort=0.05).per_image["distance"][0] == pytest.approx(
        0.8, abs=0.01
    )
    assert evaluate(votes, images[:1], [0], "minimal", effort=0.05).per_image["distance"] == [np.inf]


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the published weights and MNIST")
def test_the_least_change_on_wong_and_kolters_net_is_the_solvers():
    with gzip.open(SHARED / "data/mnist/t10k-images-idx3-ubyte.gz") as file:
        image = torch.tensor(np.frombuffer(file.read(), np.uint8, 784, 16 + 8 * 784)).view(1, 1, 28, 28) / 255
    report = evaluate(HONEST["wong-kolter-mnist"].build(SHARED / "models"), image, [5], "minimal")
    assert 0.0940014 <= report.per_image["distance"][0] < 1.01 * 0.0940014


def test_the_command_takes_each_threat(cli, data_root):
    words = ["validate", "--ckpt_path", "cnn-mnist", "--data.root", data_root, "--robustness.images", 6]
    threat = ["--robustness.norm", "l1", "--robustness.targets", 3, "--robustness.quantize", "true"]
    report = Report.load(cli(*words, *threat, "--robustness.attacks", "minimal", "--robustness.effort", 0.1))
    assert str(report.typed.threat) == "L1 10, targeted, 8-bit images"
    assert report.per_image["adversarial_prediction"] == [3] * 6


def test_least_changes_get_a_repair_also_at_a_budget_of_0():
    images, labels = (net := Linear(3)).problem(8)
    model = Behind(lambda x: x.detach(), net)
    usual, none = (evaluate(model, images, labels, "minimal", eps=eps).per_image["distance"] for eps in (None, 0))
    assert none == pytest.approx(usual, rel=0.02)
