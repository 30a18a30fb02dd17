import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from plain import PlainAKOrN
from torch.testing import assert_close

from neurobust import InputError
from opl import AKOrN, reference
from opl.coupling import Coupling

FIXTURES = Path(__file__).parent / "fixtures"


def force(net, use_planes):
    for module in net.modules():
        if isinstance(module, Coupling):
            module.use_planes = use_planes
    return net


def relative_error(actual, expected):
    return ((actual - expected).abs().max() / expected.abs().max()).item()


@pytest.mark.parametrize("use_planes", [True, False, None])
@pytest.mark.parametrize(("n", "steps"), [(2, 3), (4, 5)])
def test_logits_and_input_gradient_are_the_authors(n, steps, use_planes):
    known = torch.load(FIXTURES / f"akorn-n{n}-expected.pt")
    net = force(AKOrN.from_reference(FIXTURES / f"akorn-n{n}.pt", oscillator_dim=n, steps=steps), use_planes)
    assert (net(known["images"], known["initial_state"]) - known["logits"]).abs().max() < 1e-4

    images = known["images"].double().requires_grad_()
    logits = net.double()(images, initial_state=known["initial_state"].double())
    (gradient,) = torch.autograd.grad(logits[:, 0].sum(), images)
    assert relative_error(logits, known["logits"]) < 1e-6
    assert relative_error(gradient, known["input_gradient"]) < 1e-6


@pytest.mark.parametrize(("n", "steps"), [(2, 3), (4, 5)])
def test_the_plain_twin_gives_the_authors_logits(n, steps):
    known = torch.load(FIXTURES / f"akorn-n{n}-expected.pt")
    plain = PlainAKOrN(2 * n, n, steps)
    plain.load_state_dict(torch.load(FIXTURES / f"akorn-n{n}.pt"))
    logits = plain.double().eval()(known["images"].double(), known["initial_state"].double())
    assert relative_error(logits, known["logits"]) < 1e-6


def test_the_papers_model_has_its_parameter_count():
    net = AKOrN(channels=128, oscillator_dim=2, steps=3, layers=3, num_classes=10)
    assert sum(p.numel() for p in net.parameters() if p.requires_grad) == 28_072_208


@pytest.mark.parametrize("use_planes", [True, False])
@pytest.mark.parametrize(
    ("shape", "n", "layers", "shared"), [((1, 28, 28), 2, 3, True), ((5, 9, 14), 4, 4, False), ((2, 3, 7), 2, 2, False)]
)
def test_energies_and_every_gradient_match_the_plain_twin(shape, n, layers, shared, use_planes):
    plain = PlainAKOrN(4, n, 2, layers, 3, shape[0], shared).double()
    ours = force(AKOrN.from_reference(plain.state_dict(), n, steps=2), use_planes).double().train()
    images = torch.rand(3, *shape, dtype=torch.float64, requires_grad=True)
    state = torch.randn(3, 4, *shape[1:], dtype=torch.float64)
    energies, plain_energies = [], []
    logits = ours.head(ours.features(images, state, energies))
    logits.square().sum().backward()
    image_gradient, images.grad = images.grad, None
    expected = plain(images, state, plain_energies)
    expected.square().sum().backward()

    assert_close((logits, energies, image_gradient), (expected, plain_energies, images.grad))
    gradients = reference.translate({name: p.grad for name, p in plain.named_parameters()})
    assert_close({name: p.grad for name, p in ours.named_parameters()}, gradients)


def couple(coupling, x):
    order, operator = coupling.operator(x)
    return operator(x.permute(order)).permute([order.index(d) for d in range(4)])


@settings(max_examples=40)
@given(st.integers(1, 20), st.integers(1, 20), st.sampled_from([1, 3, 5, 7, 9]), st.integers(1, 3))
def test_planes_give_the_direct_convolution_at_any_size(height, width, kernel_size, batch):
    coupling = force(Coupling(3, kernel_size).double(), True)
    x = torch.randn(batch, 3, height, width, dtype=torch.float64)
    assert_close(couple(coupling, x), F.conv2d(x, coupling.weight, coupling.bias, padding="same"))


@pytest.mark.parametrize(
    "change",
    [
        lambda c: c.weight.data.mul_(2),
        lambda c: c.load_state_dict(Coupling(2, 5).state_dict()),
        lambda c: c.double(),
        lambda c: (couple(c, torch.ones(1, 2, 6, 6)).sum().backward(), torch.optim.Adam(c.parameters(), 0.1).step()),
    ],
    ids=["data", "load_state_dict", "to", "optimiser"],
)
def test_the_cached_spectrum_follows_the_weights(change):
    coupling, x = force(Coupling(2, 5), True), torch.randn(2, 2, 6, 6)
    couple(coupling, x)
    change(coupling)
    x = x.to(coupling.weight.dtype)
    assert_close(couple(coupling, x), coupling(x))


def test_a_call_in_inference_mode_does_not_spoil_later_gradients():
    net, images = force(AKOrN(4, deterministic=True), True).eval(), torch.rand(2, 3, 11, 13, requires_grad=True)
    with torch.inference_mode():
        net(images)
    gradients = [torch.autograd.grad(model(images).sum(), images) for model in (net, copy.deepcopy(net))]
    assert_close(*gradients)


@pytest.mark.parametrize("use_planes", [True, False])
def test_bfloat16_autocast_stays_near_float32(use_planes):
    net = force(AKOrN(4, steps=1, layers=2, deterministic=True), use_planes).eval()
    images = torch.rand(4, 3, 16, 16)
    with torch.autocast("cpu", torch.bfloat16):
        logits = net(images)
    logits.sum().backward()
    assert relative_error(logits.float(), net(images)) < 0.05
    assert all(p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in net.parameters())


def test_only_the_deterministic_variant_repeats_itself_at_any_place_in_the_batch():
    images = torch.rand(1, 3, 40, 12).expand(2, -1, -1, -1)
    assert_close(*AKOrN(4, deterministic=True).eval()(images))
    assert not torch.allclose(*AKOrN(4).eval()(images))


def test_draws_give_the_log_of_the_mean_softmax():
    ensemble, single, images = AKOrN(4, draws=3).eval(), AKOrN(4).eval(), torch.rand(2, 3, 8, 8)
    single.load_state_dict(ensemble.state_dict())
    torch.manual_seed(1)
    expected = torch.stack([single(images).softmax(1) for _ in range(3)]).mean(0).log()
    torch.manual_seed(1)
    assert_close(ensemble(images), expected)


@pytest.mark.parametrize("prefix", ["", "ema_model.", "0."])
@pytest.mark.parametrize("nested", [False, True])
def test_every_wrapping_of_the_authors_loads(prefix, nested, tmp_path):
    bare = torch.load(FIXTURES / "akorn-n2.pt")
    saved = {prefix + key: value for key, value in bare.items()}
    if prefix:
        saved["online_model.conv0.weight" if prefix == "ema_model." else "1.0.weight"] = torch.zeros(1)
    torch.save({"model_state_dict": saved} if nested else saved, tmp_path / "model.pth")
    assert_close(AKOrN.from_reference(tmp_path / "model.pth").state_dict(), AKOrN.from_reference(bare).state_dict())


@pytest.mark.parametrize("bad", [{"oscillator_dim": 3}, {"channels": 6, "oscillator_dim": 4}, {"steps": 0}])
def test_impossible_settings_are_named(bad):
    with pytest.raises(InputError, match=list(bad)[-1]):
        AKOrN(**bad)
