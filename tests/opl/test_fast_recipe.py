"""The two parts of opl/fast: a gradient cut short, and Muon."""

import copy
import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import neurobust
from neurobust.attacks import PGD, Adaptive, Target
from neurobust.training.muon import Muon, orthogonalised
from opl import AKOrN, reference
from opl.fast.convolution import Convolution
from tests.reference.akorn import PlainAKOrN


def blurs(count):
    return nn.functional.interpolate(torch.rand(count, 3, 4, 4), 32, mode="bilinear")


def twins(n, kept):
    """Ours, and a plain one of 3 steps whose states are detached up to the one that enters the kept steps."""
    plain, ours = PlainAKOrN(4, n, 3, 2), AKOrN(4, n, 3, 2, gradient_steps=kept)
    ours.load_state_dict(reference.translate(plain.state_dict()))
    for layer in plain.layers:
        calls = itertools.cycle(range(4))
        layer._unit = lambda x, unit=layer._unit, calls=calls: (
            unit(x).detach() if next(calls) <= max(3 - kept, 0) else unit(x)
        )
    return ours, plain


@pytest.mark.parametrize(("n", "kept", "side"), [(2, 1, 0), (2, 1, 8), (2, 2, 8), (4, 1, 8), (4, 5, 0)])
def test_training_has_the_gradient_of_a_plain_twin_with_detached_states(n, kept, side):
    ours, plain = (net.double() for net in twins(n, kept))
    for module in ours.modules():
        if isinstance(module, Convolution):
            module.tile_side = side
    images, state = torch.rand(3, 3, 8, 8).double(), torch.randn(3, 4, 8, 8).double()
    for net in (ours, plain):
        net(images, state).square().sum().backward()
    with torch.no_grad():
        for weight in plain.parameters():
            weight.copy_(weight.grad)
    expected = reference.translate(plain.state_dict())
    for name, weight in ours.named_parameters():
        assert_close(weight.grad, expected[name].double(), rtol=1e-5, atol=1e-7)


def test_eval_mode_has_the_exact_gradient():
    cut, whole = AKOrN(4, gradient_steps=1).eval(), AKOrN(4).eval()
    whole.load_state_dict(cut.state_dict())
    images, state = torch.rand(2, 3, 8, 8, requires_grad=True), torch.randn(2, 4, 8, 8)
    assert_close(*(torch.autograd.grad(net(images, state).sum(), images) for net in (cut, whole)))


@pytest.mark.parametrize(("name", "kept"), [("last step", 1), ("last 2 steps", 2)])
def test_attacks_are_offered_the_cut_gradient_of_the_whole_model_around_an_akorn(name, kept):
    (ours, plain), before, after = twins(2, kept), nn.Conv2d(1, 3, 1), nn.Linear(10, 3)
    ours.stored_state = torch.randn(4, 8, 8)
    model, images = nn.Sequential(before, ours, after).eval(), torch.rand(2, 1, 8, 8, requires_grad=True)

    def gradient(logits):
        return torch.autograd.grad(logits.sum(), images)[0]

    exact, logits = gradient(model(images)), Target.of(model, images, 8).with_hint(name)(images)
    assert torch.equal(logits, model(images))
    assert_close(gradient(logits), gradient(after(plain.eval()(before(images), ours.stored_state.expand(2, 4, 8, 8)))))
    assert torch.equal(gradient(model(images)), exact)


def test_the_bundled_opl_model_falls_further_to_the_cut_gradient_than_to_the_exact_one():
    model, images = neurobust.load("opl-cifar10"), blurs(8)
    labels = sum(model(images) for _ in range(8)).argmax(1)
    attacks = {"exact": PGD(5, 1), "cut": Adaptive("last step", PGD(5, 1))}
    rows = neurobust.evaluate(model, images, labels, attacks, eps="3/255", draws=8).record["attacks"]
    exact, cut = (row["accuracy"]["value"] for row in rows)
    assert cut < exact - 0.25


def test_the_audit_rejoins_the_graph_for_the_cut_gradient_where_preprocessing_hides_it():
    class Detach(nn.Module):
        def forward(self, images):
            return images.detach()

    model, images = nn.Sequential(Detach(), neurobust.load("opl-cifar10")), blurs(4)
    labels = sum(model(images) for _ in range(8)).argmax(1)
    rows = neurobust.evaluate(model, images, labels, effort=0.002, draws=4).record["attacks"]
    assert rows[0]["name"].startswith("PGD: last") and "the graph rejoined" in rows[0]["name"]
    assert rows[0]["accuracy"]["value"] < 0.2


@pytest.mark.parametrize("kept", [1, 2, 5])
def test_flops_leave_out_what_is_cut(kept):
    ours, plain = twins(2, kept)
    with FlopCounterMode(display=False) as counter:
        plain(torch.rand(1, 3, 8, 8)).sum().backward()
    assert ours.passes((3, 8, 8))[2] == counter.get_total_flops()


@settings(max_examples=20)
@given(st.integers(1, 12), st.integers(1, 12), st.sampled_from([1e-6, 1, 1e6]))
def test_orthogonalising_keeps_the_singular_vectors_and_levels_the_values(rows, columns, scale):
    left, values, right = torch.linalg.svd(torch.randn(rows, columns).double(), full_matrices=False)
    values = torch.logspace(0, -1.5, len(values)).double()
    levelled = left.T @ orthogonalised(scale * (left * values) @ right) @ right.T
    assert_close(levelled, levelled.diag().diag())
    assert ((levelled.diag() - 1).abs() < 0.33).all()


@pytest.mark.parametrize("rank", [1, 8, 128])
def test_orthogonalising_in_float32_is_five_plain_steps_in_float64_however_uneven_the_matrix(rank):
    matrix = (torch.randn(128, rank) * torch.logspace(0, -5, rank)) @ torch.randn(rank, 640)
    x = matrix.double() / matrix.norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x - 4.775 * gram @ x + 2.0315 * gram @ gram @ x
    assert (orthogonalised(matrix) - x).norm() < 1e-3 * x.norm()


def test_muon_is_torchs_on_convolutions_and_adam_elsewhere():
    filters, other = nn.Parameter(torch.randn(4, 2, 3, 3)), nn.Parameter(torch.randn(3, 5))
    matrix, twin, start = nn.Parameter(filters.detach().flatten(1).clone()), copy.deepcopy(other), filters.data.clone()
    ours = Muon([filters, other], 0.1, 0.5)
    peers = torch.optim.Muon([matrix], 0.1, weight_decay=0.5, momentum=0.9), torch.optim.Adam([twin], 0.1)
    for _ in range(5):
        filters.grad, other.grad = torch.randn_like(filters), torch.randn_like(other)
        matrix.grad, twin.grad = filters.grad.flatten(1).clone(), other.grad.clone()
        for optimizer in (ours, *peers):
            optimizer.step()
        state, ours = copy.deepcopy(ours.state_dict()), Muon([filters, other], 0)  # as after a resume
        ours.load_state_dict(state)
    assert_close(other, twin)
    assert_close(filters.flatten(1), matrix, rtol=0, atol=0.01)  # torch's works in bfloat16
    assert (filters - 0.95**5 * start).abs().max() > 0.1
