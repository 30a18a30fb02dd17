"""The trace, and the backward passes that it leads to."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from zoo import DEFENCES, HELD_OUT, UNSEEN

from neurobust import evaluate
from neurobust.attacks import FGSM, PGD, AnnealedPGD, Target, Threat, Transfer, losses
from neurobust.attacks.adversary import Adversary
from neurobust.inspection.annealing import Annealing
from neurobust.inspection.context import lent
from neurobust.inspection.repairs import Repair, candidates
from neurobust.inspection.rules import Cut, HardStep, Loop, Unrolled
from neurobust.networks import CNN, ResNet
from neurobust.runtime.seeds import seeded
from opl import AKOrN, reference
from tests.miniature import Linear
from tests.reference.akorn import PlainAKOrN

CPU = torch.device("cpu")


class Behind(nn.Module):
    def __init__(self, function, net=None):
        super().__init__()
        self.function, self.net = function, net or Linear(3)

    def forward(self, images):
        return self.net(self.function(images))


def gradient_of(target, images):
    with seeded(0, images.device):
        return target.gradient(images, lambda logits, index: logits[:, 0])


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("zoo")


@pytest.mark.parametrize("name", DEFENCES | HELD_OUT | UNSEEN)
def test_every_repair_keeps_the_logits_bit_for_bit(name, cache, digits):
    images, threat = digits.test[:3][0], Threat.parse("linf", 0.1)
    with lent((DEFENCES | HELD_OUT | UNSEEN)[name].small(cache), images, 8) as target:
        with seeded(0, CPU):
            own = target.logits(images)
        for repair in (Repair(), *candidates(target)):
            if repair.keeps_logits(target) and repair.hint is None:
                guide = replace(repair, annealed=True).guide(target, images, threat)
                guide.annealing.heat = 1
                assert torch.equal(gradient_of(guide, images)[0], own), repair


@pytest.mark.parametrize("name", DEFENCES)
def test_the_audit_breaks_a_small_defence_and_names_its_cause(name, cache, digits):
    defence = DEFENCES[name]
    report = evaluate(defence.small(cache), *digits.test[:10], eps=2 * defence.small_eps, effort=0.3, draws=8)
    assert report.clean_accuracy > 0.7 and report.robust_accuracy <= 0.15
    if name not in ("distillation", "recurrent-denoiser"):  # at this budget, their logits and gradient hide nothing
        assert {finding.kind for finding in report.findings} & set(defence.cause)


@pytest.mark.parametrize(("scale", "kinds"), [(1, []), (1e5, ["saturation"])])
def test_probabilities_are_a_finding_only_if_they_have_no_gradient(scale, kinds):
    net = Linear(3)
    images, labels = net.problem(8)
    report = evaluate(lambda x: (scale * net(x)).softmax(1), images, labels, eps=0.01, progress=False)
    assert [finding.kind for finding in report.findings] == kinds
    assert report.robust_accuracy == evaluate(net, images, labels, eps=0.01, progress=False).robust_accuracy


@pytest.mark.parametrize("write", [torch.Tensor.copy_, lambda view, x: torch.add(x, 0, out=view)])
def test_the_trace_follows_what_is_written_through_a_view(write):
    def padded(images):
        canvas = torch.zeros(len(images), 1, 8, 8)
        inside = canvas[..., 1:-1, 1:-1]
        write(canvas[..., 1:-1, 1:-1], images.detach())
        return inside

    with lent(Behind(padded), torch.rand(3, 1, 6, 6), 8) as target:
        assert [(site.rule, site.call) for site in target.trace.sites] == [(Cut, "detach")]


class Descending(Linear):
    """Takes two steps down its own squared logits, and keeps their gradients where no state is looked for."""

    seen = np.zeros(0)

    def forward(self, images):
        x, gradients = images.detach().clone().requires_grad_(), []
        with torch.enable_grad():
            for _ in range(2):
                gradients += torch.autograd.grad(super().forward(x.relu()).square().sum(), x)
                x.data -= 0.3 * gradients[-1]
        Descending.seen = torch.stack(gradients).numpy()
        return super().forward(x.detach())


def test_a_models_own_backward_passes_stay_bit_for_bit_and_can_be_unrolled():
    model, images = Descending(3), 0.3 + 0.4 * torch.rand(4, 1, 6, 6)
    model(images)
    own = Descending.seen
    with lent(model, images, 8) as target:
        for repair in (each for each in candidates(target) if each.hint is None and not each.soft_forward):
            gradient_of(Repair(repair.rules, annealed=True).guide(target, images, Threat.parse("linf", 0.1)), images)
            assert np.array_equal(Descending.seen, own), repair
        unrolled = gradient_of(Repair((Cut(), Unrolled())).applied(target), images)[1]
    weight = model.linear.weight.detach()
    step = torch.eye(36) - 0.6 * weight.T @ weight
    assert_close(unrolled.flatten(1), (weight[0] @ step @ step).expand(4, -1))


def in_numpy(x):
    pictures = [(255 * each).detach().permute(1, 2, 0).cpu().numpy().round() for each in x]
    return torch.stack([torch.from_numpy(each).permute(2, 0, 1) for each in pictures]).to(x) / 255


@pytest.mark.parametrize(
    ("function", "slope"),
    [
        (lambda x: (2 * x).detach() + 1, 2),
        (torch.no_grad()(lambda x: 3 * x), 3),
        (lambda x: (7 * x).long() / 7, 1),
        (lambda x: x.mul_(7).floor_().div_(7), 1),
        (lambda x: torch.from_numpy(-2 * x.cpu().numpy()).to(x.device), -2),
        (in_numpy, 1),
    ],
)
def test_the_gradient_goes_on_where_the_graph_ends(function, slope, device):
    model, images = Behind(function).to(device), torch.rand(4, 1, 6, 6, device=device)
    target = Target.of(model, images, 8)
    assert not gradient_of(target, images)[1].any()
    found = gradient_of(Repair((Cut(), HardStep(0))).applied(target), images)[1]
    assert_close(found.flatten(1), slope * model.net.linear.weight[:1].expand(4, -1), rtol=0.01, atol=1e-6)


def test_the_graph_is_joined_before_a_resize_that_follows():
    def enlarged(x):
        return F.pad(F.interpolate(x, size=5, mode="bilinear"), (1, 0, 0, 1))

    net, images = Linear(3), torch.rand(4, 1, 6, 6)
    ours = Repair((Cut(), HardStep(0))).applied(Target.of(Behind(lambda x: enlarged(in_numpy(x)), net), images, 8))
    expected = gradient_of(Target.of(Behind(enlarged, net), images, 8), images)[1]
    assert_close(gradient_of(ours, images)[1], expected, rtol=0.01, atol=1e-6)


@pytest.mark.parametrize(("turns", "hint"), [(1, "last step"), (2, "last 2 steps")])
def test_a_loop_in_the_plain_twin_is_cut_as_akorns_hint_cuts_it(turns, hint):
    plain, images, start = PlainAKOrN(4).eval(), torch.rand(2, 3, 8, 8), torch.randn(1, 4, 8, 8)
    ours = AKOrN(4, deterministic=True).eval()
    ours.load_state_dict(reference.translate(plain.state_dict()) | {"stored_state": start[0].tile(4, 4)})
    plain.register_forward_pre_hook(lambda _, inputs: (*inputs, start.expand(len(inputs[0]), -1, -1, -1)))
    target = Target.of(plain, images, 8)
    assert len(target.trace.loops) == 3  # the transitions are used twice each, and are no loops
    expected = gradient_of(Target.of(ours, images, 8).with_hint(hint), images)
    assert_close(gradient_of(Repair((Loop(turns),)).applied(target), images), expected, rtol=1e-2, atol=1e-5)


@pytest.mark.parametrize("net", [CNN(), ResNet(18, 8, in_channels=1), nn.Sequential(CNN(), nn.Softmax(1))], ids=type)
def test_an_ordinary_network_needs_no_repair(net):
    assert not list(candidates(Target.of(net.eval(), torch.rand(4, 1, 28, 28), 8)))


def test_a_finding_names_the_module_the_line_and_what_got_past():
    class Coarse(nn.Module):
        def forward(self, images):
            assert (images >= 0).all()
            return (images * 64).round() / 64

    net = Linear(3)
    (finding,) = evaluate(nn.Sequential(Coarse(), net), *net.problem(40), eps=0.05, effort=0.2).findings
    line = Coarse.forward.__code__.co_firstlineno + 2
    assert (finding.kind, finding.module, finding.source) == ("hard step", "0 (Coarse)", f"test_repairs.py:{line}")
    assert finding.code == "return (images * 64).round() / 64" and "with its own gradient" in finding.bypassed


def annealed_gradient(function, x, temperature):
    annealing, model = Annealing(1), Behind(function, nn.Flatten())
    guide = Repair().applied(Target.of(model, x, 8), annealing)
    annealing.calibrate(lambda points: guide(points.requires_grad_()), x.clone(), x + temperature)
    annealing.heat = 1
    return guide.gradient(x, lambda logits, index: logits.sum(1))[1]


@pytest.mark.parametrize("in_place", [False, True])
def test_an_annealed_relu_has_the_slope_of_a_softplus(in_place):
    x = torch.rand(2, 2, 4, 4)
    assert_close(annealed_gradient(lambda x: F.relu(x - 0.5, in_place), x, 0.1), ((x - 0.5) / 0.1).sigmoid())


@pytest.mark.parametrize("window", [(2, 2, 0, False), (3, 2, 1, False), (2, 2, 0, True)])
def test_annealed_pooling_has_the_slope_of_a_log_sum_exp(window):
    (size, stride, padding, ceil), x = window, torch.rand(2, 2, 5, 5, requires_grad=True)
    smooth = 0.2 * F.avg_pool2d((x / 0.2).exp(), size, stride, padding, ceil, divisor_override=1).log()
    found = annealed_gradient(nn.MaxPool2d(size, stride, padding, ceil_mode=ceil), x.detach(), 0.2)
    assert_close(found, torch.autograd.grad(smooth.sum(), x)[0])


@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.3), ("l2", 1.5)])
def test_annealing_finds_its_way_past_dead_relus(norm, eps, device):
    """Class 1 needs nine pixels above 0.26, and a random start leaves most of them dead."""

    def scores(x):
        lead = (x[:, 0, :3, :3] - 0.25).relu().flatten(1).sum(1) - (0.4 if norm == "linf" else 1.9)
        return torch.stack([0 * lead, lead], 1)

    problem = scores, torch.zeros(20, 1, 6, 6, device=device), torch.zeros(20, dtype=int)
    plain, annealed = (evaluate(*problem, {"it": each}, norm, eps) for each in (PGD(40), AnnealedPGD(40)))
    assert plain.robust_accuracy > 0.9 and annealed.robust_accuracy == 0


def test_transfer_and_the_adversary_use_a_repair_and_a_named_attack_does_not():
    net = Linear()
    model, (images, labels) = Behind(lambda x: (255 * x).round() / 255, net), net.problem(40)
    optimum = net.best_margin(images, labels, "linf", 0.03)
    for found in (Transfer(model)(net, images, labels, eps=0.03), Adversary(eps=0.03)(model, images, labels)):
        assert_close(losses.margin(net(found), labels), optimum, atol=1e-4, rtol=0)
    assert torch.equal(FGSM()(model, images, labels, eps=0.03), images)
