import copy

import pytest
import torch
from precision import LiveBytes
from torch.nn.utils import prune
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from neurobust import InputError
from opl import AKOrN, akorn, kuramoto, readout, reference
from opl.fast import memory, pixelwise, planes
from opl.fast.convolution import Convolution
from opl.fast.grouping import GroupNormInBlocks
from opl.fast.normalising import after_norm_and_relu
from tests.paths import FIXTURES
from tests.reference.akorn import PlainAKOrN


def force(net, side):
    for module in net.modules():
        if isinstance(module, Convolution):
            module.tile_side = side
    return net


def relative_error(actual, expected):
    return ((actual - expected).abs().max() / expected.abs().max()).item()


@pytest.mark.parametrize("side", [0, 8, 32, None])
@pytest.mark.parametrize(("n", "steps"), [(2, 3), (4, 5)])
def test_logits_and_input_gradient_are_the_authors(n, steps, side):
    known = torch.load(FIXTURES / f"akorn-n{n}-expected.pt")
    net = force(AKOrN.from_reference(FIXTURES / f"akorn-n{n}.pt", oscillator_dim=n, steps=steps), side)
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


def assert_matches_the_plain_twin(shape, n, layers, shared, side, training=True):
    plain = PlainAKOrN(4, n, 2, layers, 3, shape[0], shared).double()
    plain(torch.rand(3, *shape, dtype=torch.float64))  # moves the running statistics off their defaults
    plain.train(training)
    plain.float().double()  # as ours is rounded on loading
    ours = force(AKOrN.from_reference(plain.state_dict(), n, steps=2), side).double().train(training)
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
    assert_close(ours.state_dict(), reference.translate(plain.state_dict()))  # BatchNorm's statistics


@pytest.mark.parametrize("side", [0, 6, 32])
@pytest.mark.parametrize(
    ("shape", "n", "layers", "shared"), [((1, 28, 28), 2, 3, True), ((5, 9, 14), 4, 4, False), ((2, 3, 7), 2, 2, False)]
)
def test_energies_and_every_gradient_match_the_plain_twin(shape, n, layers, shared, side):
    assert_matches_the_plain_twin(shape, n, layers, shared, side)


@pytest.mark.parametrize("n", [2, 4])
def test_they_match_in_many_small_blocks_of_reused_memory(n, monkeypatch):
    monkeypatch.setattr(readout, "_WORTH_FUSING", 0)
    monkeypatch.setattr(kuramoto, "_WORTH_BLOCKS", 0)
    monkeypatch.setattr(planes, "_CPU_WHOLE", 0)
    monkeypatch.setattr(pixelwise, "_CPU_BLOCK", 100)
    monkeypatch.setattr(planes, "images_at_once", lambda *_: 2)
    monkeypatch.setattr(memory, "_SMALLEST", 1)
    for training in (True, False):
        assert_matches_the_plain_twin((3, 9, 14), n, 3, False, 6, training)


def test_a_step_keeps_much_less_than_the_plain_one_for_its_gradients(monkeypatch):
    monkeypatch.setattr(readout, "_WORTH_FUSING", 0)
    monkeypatch.setattr(memory, "_SMALLEST", 2**62)

    def kept(model):
        with LiveBytes() as live:
            _logits = model(torch.rand(64, 3, 16, 16))
        return sum(live.sizes.values())

    assert kept(force(AKOrN(4), 32)) < 0.65 * kept(PlainAKOrN(4))


def test_they_match_compiled_and_laid_out_as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(pixelwise, "compiled_devices", {"cpu"})
    monkeypatch.setattr(pixelwise, "_WORTH_COMPILING", 0)
    monkeypatch.setattr(planes, "in_blocks", lambda x: False)
    assert_matches_the_plain_twin((3, 9, 14), 4, 1, False, 6)
    assert pixelwise.compiled_devices == {"cpu"}  # it did not fall back


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("side", [0, 6, 32])
@pytest.mark.parametrize("n", [2, 4])
@pytest.mark.parametrize("compiled", [False, True])
def test_they_match_on_cuda(compiled, n, side, monkeypatch):
    monkeypatch.setattr(pixelwise, "_WORTH_COMPILING", 0 if compiled else 2**62)
    with torch.device("cuda"):
        assert_matches_the_plain_twin((3, 9, 14), n, 3, False, side)
    assert "cuda" in pixelwise.compiled_devices


class NoReading(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.overloadpacket.__name__ not in ("equal", "_local_scalar_dense", "nonzero")
        return function(*args, **(kwargs or {}))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("training", [False, True])
def test_a_pass_on_cuda_never_waits_to_read_a_value(training):
    net, images = force(AKOrN(4, coupling_gain=2), 32).cuda().train(training), torch.rand(2, 3, 8, 8, device="cuda")
    net(images)
    with NoReading():
        net(images.requires_grad_()).sum().backward()
    assert images.grad.any()


def test_a_model_that_the_user_compiles_gives_the_same():
    net, images = force(AKOrN(4, deterministic=True), 32).eval(), torch.rand(2, 3, 7, 10, requires_grad=True)
    logits = [model(images) for model in (net, torch.compile(net, backend="aot_eager"))]
    assert_close(*logits)
    assert_close(*(torch.autograd.grad(each.sum(), [images, *net.parameters()]) for each in logits))


def test_a_wide_model_keeps_the_plain_logits_in_float32_by_the_methods_it_chooses():
    plain, images, state = PlainAKOrN(64).eval(), torch.rand(8, 3, 16, 16), torch.randn(8, 64, 16, 16)
    with torch.no_grad():
        assert (AKOrN.from_reference(plain.state_dict())(images, state) - plain(images, state)).abs().max() < 1e-4


@pytest.mark.parametrize("n", [2, 4])
def test_a_start_from_zeros_gives_the_plain_gradient(n):
    plain, images = PlainAKOrN(4, n, layers=1).double().eval(), torch.rand(2, 3, 5, 5).double().requires_grad_()
    ours, state = AKOrN.from_reference(plain.state_dict(), n).double(), images.new_zeros(2, 4, 5, 5)
    assert_close(*(torch.autograd.grad(model(images, state).sum(), images) for model in (ours, plain)))


def test_pairs_of_length_zero_give_finite_gradients():
    net, images = AKOrN(4, layers=1), torch.rand(2, 3, 5, 5, requires_grad=True)
    torch.nn.utils.vector_to_parameters(torch.zeros(296), net.readouts[0].pairs.parameters())
    net(images).sum().backward()
    assert all(each.grad.isfinite().all() for each in (images, *net.parameters()))


@pytest.mark.parametrize("side", [0, 32])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_precision_model_stays_near_float32(dtype, side):
    net, images = force(AKOrN(4, steps=1, layers=2, deterministic=True), side).eval(), torch.rand(2, 3, 8, 8)
    expected, logits = net(images), net.to(dtype)(images.to(dtype))
    logits.sum().backward()
    assert logits.dtype == dtype
    assert relative_error(logits.float(), expected) < 0.05


def test_hooks_see_every_convolution_and_pruning_takes_effect():
    net, images, seen = force(AKOrN(4, layers=1, deterministic=True), 32).eval(), torch.rand(2, 3, 6, 6), []
    twin = copy.deepcopy(net)
    for module, other in zip(net.modules(), twin.modules(), strict=True):
        if isinstance(module, Convolution):
            module.register_forward_hook(lambda *call: seen.append(call))
            other.weight.data = prune.l1_unstructured(module, "weight", 0.5).weight.detach()
    for _ in range(2):
        logits = net(images)
        logits.sum().backward()
    assert_close(logits, twin(images))
    assert len(seen) == 2 * (3 + 4)
    for module, (x,), output in seen:
        assert_close(output, torch.nn.Conv2d.forward(module, x))


def test_second_derivatives_and_export_are_refused():
    net, images = AKOrN(4, layers=1).eval(), torch.rand(2, 3, 5, 5, requires_grad=True)
    with pytest.raises(NotImplementedError, match="second derivatives"):
        torch.autograd.grad(net(images).sum(), images, create_graph=True)
    with pytest.raises(NotImplementedError, match="exported"):
        torch.export.export(net, (images,))


def test_no_images_give_no_logits():
    assert AKOrN(4).eval()(torch.rand(0, 3, 8, 8)).shape == (0, 10)


def test_a_call_in_inference_mode_does_not_spoil_later_gradients():
    net, images = force(AKOrN(4, deterministic=True), 32).eval(), torch.rand(2, 3, 11, 13, requires_grad=True)
    with torch.inference_mode():
        net(images)
    gradients = [torch.autograd.grad(model(images).sum(), images) for model in (net, copy.deepcopy(net))]
    assert_close(*gradients)


@pytest.mark.parametrize("side", [0, 32])
def test_bfloat16_autocast_stays_near_float32(side, monkeypatch):
    monkeypatch.setattr(akorn, "_cpu_autocast_pays", lambda: True)
    net = force(AKOrN(4, steps=1, layers=2, deterministic=True), side).eval()
    images = torch.rand(4, 3, 16, 16)
    with torch.autocast("cpu", torch.bfloat16):
        logits = net(images)
    logits.sum().backward()
    assert relative_error(logits.float(), net(images)) < 0.05
    assert all(p.grad.dtype == torch.float32 and p.grad.isfinite().all() for p in net.parameters())


@pytest.mark.parametrize("kind", ["batch", "running", "group"])
def test_the_norms_of_large_bfloat16_maps_round_only_their_results(kind, monkeypatch):
    monkeypatch.setattr(pixelwise, "_CPU_BLOCK", 1000)
    norm = (torch.nn.GroupNorm(3, 6) if kind == "group" else torch.nn.BatchNorm2d(6)).train(kind != "running")
    torch.nn.init.normal_(norm.weight), torch.nn.init.normal_(norm.bias)
    twin, x = copy.deepcopy(norm), (torch.randn(5, 6, 8, 9) + 3).bfloat16().requires_grad_()
    if kind == "group":
        ours, exact = GroupNormInBlocks.apply(x, norm.weight, norm.bias, 3, norm.eps), twin(x.float())
    else:
        ours, exact = after_norm_and_relu(torch.clone, norm, x), twin(x.float()).relu()
    gradient = torch.randn_like(x)
    both = [
        (y, *torch.autograd.grad(y, [x, *each.parameters()], gradient)) for y, each in ((ours, norm), (exact, twin))
    ]
    assert all(relative_error(*pair) < 0.01 for pair in zip(*both, strict=True))
    assert_close(norm.state_dict(), twin.state_dict())


def test_a_cpu_without_bfloat16_computes_the_features_in_float32(monkeypatch):
    monkeypatch.setattr(akorn, "_cpu_autocast_pays", lambda: False)
    net, images = AKOrN(4, deterministic=True).eval(), torch.rand(2, 3, 8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        features = net.features(images)
    assert torch.equal(features, net.features(images))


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


class Halved(Convolution):
    def forward(self, x):
        return super().forward(x) / 2


@pytest.mark.parametrize("part", ["oscillators.1.coupling", "readouts.0.residual.1.2", "readouts.1.output.2"])
@pytest.mark.parametrize("kind", ["subclass", "plain", "patched"])
def test_a_changed_convolution_is_called(part, kind):
    net = AKOrN(4, layers=2, steps=2, deterministic=True).double().eval()
    twin, old = copy.deepcopy(net), net.get_submodule(part)
    for weight in twin.get_submodule(part).parameters():
        weight.data /= 2
    if kind == "patched":
        old.forward = lambda x: torch.nn.Conv2d.forward(old, x) / 2
    else:
        shape = old.in_channels, old.out_channels, old.kernel_size[0]
        new = Halved(*shape) if kind == "subclass" else torch.nn.Conv2d(*shape, padding="same")
        new.double().load_state_dict((old if kind == "subclass" else twin.get_submodule(part)).state_dict())
        net.set_submodule(part, new if kind == "subclass" else torch.nn.Sequential(new))
    images = torch.rand(2, 3, 16, 16, dtype=torch.float64, requires_grad=True)
    ours, expected = ((y := each(images), *torch.autograd.grad(y.sum(), images)) for each in (net, twin))
    assert_close(ours, expected)
