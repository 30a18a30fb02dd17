"""The traces behind the pictures of an AKOrN."""

import math

import pytest
import torch
from PIL import Image
from torch.testing import assert_close

from neurobust.data import MNIST
from opl import AKOrN, DynamicsPictures, XPhiNetPretrain, pictures
from opl.dynamics import NEARBY_IMAGE, NEARBY_STATE, OTHER_STATE, trace
from tests.miniature import tiny_akorn


@pytest.fixture
def uncoupled(device):
    """One layer in which each oscillator only rotates, at frequency 1."""
    net = AKOrN(4, steps=3, layers=1).to(device).requires_grad_(False)
    for weight in (*net.oscillators[0].coupling.parameters(), *net.oscillators[0].drive_norm.parameters()):
        weight.zero_()
    return net


def test_free_oscillators_turn_by_an_eighth_and_keep_their_distances(uncoupled):
    dynamics = trace(uncoupled, torch.rand(3, 3, 16, 16), nudge=1e-3)
    turns = dynamics.phases[0].diff(dim=1) % (2 * math.pi)
    assert_close(turns, torch.full((3, 3, 2, 16, 16), 2 * math.pi - math.atan(1)))
    assert not dynamics.energies.any() and not dynamics.distances[NEARBY_IMAGE].any()
    assert_close(dynamics.growth, torch.ones(1), rtol=0, atol=1e-3)
    for name, distance in ((NEARBY_STATE, 1e-3), (OTHER_STATE, math.sqrt(2))):
        assert_close(dynamics.distances[name], torch.full((3, 1, 4), distance), rtol=0.1, atol=0)


def test_the_signal_is_the_whole_gradient_of_one_fixed_step_and_little_of_a_chaotic_one(device):
    def share(**settings):
        torch.manual_seed(0)
        return trace(AKOrN(4, **settings).to(device), torch.rand(3, 3, 16, 16)).signal_share

    assert share(layers=1, steps=1, deterministic=True) == pytest.approx(1, abs=1e-4)
    assert share(layers=2, steps=6, coupling_gain=6, drive_gain=6) < 0.1 * share(layers=2, coupling_gain=0.3)


def test_a_steady_drive_pulls_states_together_at_its_linear_rate(uncoupled):
    layer = uncoupled.oscillators[0]
    layer.steps, layer.rotation[:], layer.drive_norm.bias[0::2] = 24, 0, 0.5  # later, rounding is all that is left
    dynamics = trace(uncoupled, torch.rand(1, 3, 4, 4), nudge=0.1)
    apart = dynamics.distances[OTHER_STATE][0, 0]
    assert (apart[-1] / apart[-2]).item() == pytest.approx(1 - 0.5, abs=0.01)
    assert dynamics.energies[0, 0, -1].item() == pytest.approx(-0.5)


def test_tracing_repeats_and_leaves_the_network_and_the_generator_alone(tmp_path):
    net, images = tiny_akorn(channels=4, oscillator_dim=4, deterministic=True), torch.rand(2, 1, 9, 13)
    before = torch.get_rng_state()
    first, second = trace(net, images), trace(net, images)
    assert first.figures() == second.figures()
    assert net.training and torch.equal(torch.get_rng_state(), before)
    assert [tuple(each.shape) for each in first.phases] == [(2, 2, 2, 9, 13), (2, 2, 4, 5, 7)]
    drawn = [panel.lines[0].get_ydata().tolist() for panel in pictures.energy(first).axes]
    assert drawn == first.figures()["energy"]


def test_pretraining_is_drawn_when_it_is_due(trainer, data_root, tmp_path):
    runner = trainer(callbacks=[DynamicsPictures(2, every_n_epochs=5)], max_epochs=2, limit_train_batches=1)
    runner.fit(XPhiNetPretrain(tiny_akorn(layers=1), 8), MNIST(data_root, batch_size=8))
    (path,) = tmp_path.glob("*/phases.png")
    with Image.open(path) as picture:
        assert path.parent.name == "dynamics-step-2" and len(picture.getcolors(2**20)) > 200
