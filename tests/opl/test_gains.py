"""AKOrN's fixed gains on the coupling and the drive."""

import copy
import math

import pytest
import torch
from torch.func import functional_call
from torch.testing import assert_close

import neurobust
from neurobust import InputError
from neurobust.data import MNIST
from opl import AKOrN, AKOrNClassifier, XPhiNetPretrain, akorn, reference
from opl.fast.convolution import Convolution
from tests.miniature import tiny_akorn
from tests.reference.akorn import PlainAKOrN


def scaled(weights, coupling_gain, drive_gain):
    """The plain twin's weights with the gains multiplied in."""
    result = dict(weights)
    for name, weight in weights.items():
        if "c_norm" in name and drive_gain:
            result[name] = drive_gain * weight
        if "connectivity" in name and coupling_gain:
            kernel = weights[name.replace("bias", "weight")]
            result[name] = coupling_gain * math.sqrt(len(kernel) / 3) * weight / kernel.norm()
    return result


@pytest.mark.parametrize(("n", "side"), [(2, 0), (2, 8), (4, 8)])
@pytest.mark.parametrize(("coupling_gain", "drive_gain"), [(2, 6), (0.5, None), (None, 3)])
def test_logits_and_gradients_are_the_plain_twins_with_scaled_weights(coupling_gain, drive_gain, n, side):
    plain, ours = PlainAKOrN(4, n, 2, 2), AKOrN(4, n, 2, 2, coupling_gain=coupling_gain, drive_gain=drive_gain)
    for weight in plain.parameters():
        weight.data += 0.1 * torch.randn_like(weight)
    ours.load_state_dict(reference.translate(plain.state_dict()))
    for module in ours.modules():
        if isinstance(module, Convolution):
            module.tile_side = side
    images, state = torch.rand(3, 3, 8, 8).double().requires_grad_(), torch.randn(3, 4, 8, 8).double()
    weights = dict(plain.double().named_parameters())
    logits = ours.double()(images, state)
    expected = functional_call(plain, scaled(weights, coupling_gain, drive_gain), (images, state))

    logits.square().sum().backward()
    of_images, *of_weights = torch.autograd.grad(expected.square().sum(), [images, *weights.values()])
    assert_close((logits, images.grad), (expected, of_images))
    gradients = reference.translate(dict(zip(weights, of_weights, strict=True)))
    for name, weight in ours.named_parameters():
        held = drive_gain and ("rotation" in name or "drive_norm" in name)
        assert_close(weight.grad, None if held else gradients[name])


def test_gains_of_one_leave_a_new_layer_as_it_is():
    usual, held = AKOrN(64, steps=1, layers=1), AKOrN(64, steps=1, layers=1, coupling_gain=1, drive_gain=1)
    held.load_state_dict(usual.state_dict())
    images, state, energies = torch.rand(1, 3, 9, 9), torch.ones(1, 64, 9, 9), []
    usual.stem.weight.data.zero_(), held.stem.weight.data.zero_()  # so that the coupling is the whole field
    for net in (usual, held):
        net.features(images, state, energies)
    assert_close(*energies, rtol=0.005, atol=0)


@pytest.mark.parametrize("side", [0, 32])
def test_gains_under_bfloat16_autocast_stay_near_float32(side, monkeypatch):
    monkeypatch.setattr(akorn, "_cpu_autocast_pays", lambda: True)
    net = AKOrN(4, steps=1, layers=1, deterministic=True, coupling_gain=2, drive_gain=2).eval()
    net.oscillators[0].coupling.tile_side, images = side, torch.rand(4, 3, 16, 16)
    with torch.autocast("cpu", torch.bfloat16):
        features = net.features(images)
    assert_close(features.float(), net.features(images), rtol=0, atol=0.01)


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_pretrained_weights_are_fine_tuned_under_other_gains_which_hold(optimizer, trainer, data_root, tmp_path):
    def fitted(model, name):
        runner = trainer(max_steps=2, limit_val_batches=0)
        runner.fit(model, MNIST(data_root, batch_size=8))
        runner.save_checkpoint(tmp_path / name)
        return model

    pretraining = fitted(XPhiNetPretrain(tiny_akorn(deterministic=True), 8, learning_rate=0.1), "first.ckpt")
    start = copy.deepcopy(pretraining.kept_encoder.backbone.oscillators)
    network = tiny_akorn(deterministic=True, coupling_gain=2, drive_gain=6)
    settings = {"optimizer": optimizer, "learning_rate": 0.1, "weight_decay": 0.1, "ema_decay": 0.5}
    model = fitted(AKOrNClassifier(network, tmp_path / "first.ckpt", **settings), "second.ckpt")

    for name, weight in network.oscillators.named_parameters():
        assert torch.equal(weight, start.get_parameter(name)) == ("coupling" not in name)
    images = torch.rand(2, 1, 8, 8)
    assert_close(neurobust.load(tmp_path / "second.ckpt")(images), model.eval()(images))


@pytest.mark.parametrize("name", ["coupling_gain", "drive_gain"])
@pytest.mark.parametrize("gain", [0, -1, math.nan, math.inf])
def test_an_impossible_gain_is_named(name, gain):
    with pytest.raises(InputError, match=name):
        AKOrN(4, **{name: gain})
