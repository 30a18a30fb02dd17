import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

from opl.fast import costs, planes
from opl.fast.convolution import Convolution, operator
from opl.fast.schemes import Tiling


def in_planes(inputs, outputs, kernel_size, side=32, stride=1):
    convolution = Convolution(inputs, outputs, kernel_size, stride)
    convolution.tile_side = side
    return convolution


def direct(convolution, x):
    return F.conv2d(x, convolution.weight, convolution.bias, convolution.stride, convolution.padding)


@settings(max_examples=150)
@given(
    size=st.tuples(st.integers(1, 20), st.integers(1, 20)),
    kernel=st.sampled_from([(3, 1), (3, 2), (5, 1), (7, 1), (9, 1)]),
    side=st.integers(1, 20),
    batch=st.integers(1, 3),
    by_group=st.booleans(),
)
def test_planes_give_the_direct_convolution_and_its_gradients_at_any_size(size, kernel, side, batch, by_group):
    convolution = in_planes(3, 2, kernel[0], side, stride=kernel[1]).double()
    x = torch.randn(batch, 3, *size, dtype=torch.float64, requires_grad=True)
    addend, gradient = (torch.randn_like(direct(convolution, x), requires_grad=True) for _ in range(2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planes, "_CPU_WHOLE", 0 if by_group else 2**62)
        results = operator(convolution, x)(x, addend), direct(convolution, x) + addend
        assert_close(*results)
        for inputs in ([x, addend, *convolution.parameters()], x, convolution.weight):
            assert_close(*(torch.autograd.grad(y, inputs, gradient, retain_graph=True) for y in results))


@pytest.mark.parametrize("kernel_size", [3, 9])
def test_planes_round_about_as_finely_as_float32_allows(kernel_size):
    convolution, x = in_planes(64, 64, kernel_size), torch.randn(1, 64, 16, 16)
    rounded = convolution(x)
    exact = direct(convolution.double(), x.double())
    assert (rounded - exact).norm() / exact.norm() < 2e-6


@pytest.mark.parametrize("kernel", [(3, 1), (3, 2), (9, 1)])
def test_planes_in_bfloat16_keep_the_result_and_both_gradients_within_a_percent(kernel):
    convolution, x = in_planes(16, 16, kernel[0], stride=kernel[1]), torch.randn(2, 16, 13, 16, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        rounded = convolution(x)
    assert rounded.dtype == torch.bfloat16
    gradient = torch.randn_like(rounded)
    both = [(y, *torch.autograd.grad(y, [x, convolution.weight], gradient)) for y in (rounded, direct(convolution, x))]
    assert all((ours - exact).norm() < 0.01 * exact.norm() for ours, exact in zip(*both, strict=True))


@pytest.mark.parametrize("side", [0, 8])
def test_a_float32_addend_is_not_rounded_under_autocast(side):
    convolution, x, addend = in_planes(2, 2, 5, side), torch.randn(1, 2, 6, 6), torch.full((1, 2, 6, 6), 1001.0)
    with torch.autocast("cpu", torch.bfloat16):
        result = operator(convolution, x)(x, addend)
    assert_close(result, direct(convolution, x) + addend, rtol=0, atol=0.05)


def test_float16_planes_hold_a_large_uniform_field():
    convolution, x = in_planes(2, 2, 9).half(), torch.ones(1, 2, 32, 32).half()
    convolution.weight.data.fill_(5)
    assert_close(convolution(x), direct(convolution, x), rtol=0.01, atol=1)


def test_the_kernels_gradient_is_not_computed_for_an_attack(monkeypatch):
    monkeypatch.setattr(planes, "gradients", None)
    convolution, x = in_planes(2, 2, 5), torch.randn(1, 2, 6, 6, requires_grad=True)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (convolution(x), direct(convolution, x))))


def optimiser_step(convolution):
    convolution(torch.ones(1, 2, 6, 6)).sum().backward()
    torch.optim.Adam(convolution.parameters(), 0.1, fused=True).step()


def swap_in_an_average(convolution):
    average = AveragedModel(convolution)
    for other in (convolution, Convolution(2, 2, convolution.kernel_size[0])):
        average.update_parameters(other)
    for own, averaged in zip(convolution.parameters(), average.parameters(), strict=True):
        own.data, averaged.data = averaged.data, own.data


@pytest.mark.parametrize("kernel_size", [3, 5])
@pytest.mark.parametrize(
    "change",
    [
        lambda c: c.weight.data.mul_(2),
        lambda c: c.load_state_dict(Convolution(2, 2, c.kernel_size[0]).state_dict()),
        lambda c: c.to(torch.float64),
        optimiser_step,
        swap_in_an_average,
    ],
    ids=["data", "load_state_dict", "to", "optimiser", "EMA"],
)
def test_the_cached_spectrum_follows_the_weights(change, kernel_size):
    convolution, x = in_planes(2, 2, kernel_size), torch.randn(2, 2, 6, 6)
    convolution(x)
    change(convolution)
    x = x.to(convolution.weight.dtype)
    assert_close(convolution(x), direct(convolution, x))


def test_the_spectrum_is_made_once_while_the_weights_stay(monkeypatch):
    convolution, x = in_planes(2, 2, 5), torch.randn(2, 2, 6, 6)
    first = convolution(x)
    monkeypatch.setattr(planes, "spectrum_of", None)
    assert torch.equal(convolution(x), first)


@pytest.mark.parametrize(("device", "dtype"), [("cpu", torch.float32), ("cuda", torch.bfloat16)])
def test_planes_are_chosen_for_the_papers_coupling_and_not_for_one_narrow_image(device, dtype):
    assert costs.best_side(costs.Job((512, 128, 32, 32), 128, 9, 1, 3, True), dtype, device) == 32
    assert costs.best_side(costs.Job((1, 16, 32, 32), 16, 9, 1, 3, True), dtype, device) == 0


@pytest.mark.parametrize(("layer", "planes_won"), [(0, True), (1, True), (2, False)])
def test_a_gpu_trains_64_channels_by_the_methods_that_were_quicker_on_an_h200(layer, planes_won):
    width, side = 64 << layer, 32 >> layer
    job = costs.Job((512, width, side, side), width, 9 - 2 * layer, 1, 3, True)
    assert bool(costs.best_side(job, torch.bfloat16, "cuda")) == planes_won


def test_each_kind_of_cpu_chooses_by_its_own_prices(monkeypatch):
    def side(avx512, dtype, channels):
        monkeypatch.setattr(costs, "has_avx512", lambda: avx512)
        return costs.best_side(costs.Job((64, channels, 16, 16), channels, 3, 1, 1, True), dtype, "cpu")

    kinds = (False, torch.float32), (True, torch.float32), (True, torch.bfloat16)
    choices = [tuple(side(*kind, channels) for channels in range(16, 257, 4)) for kind in kinds]
    assert len(set(choices)) == 3
    assert all(not each[0] and each[-1] for each in choices)  # direct if narrow, and planes if wide


def test_a_large_image_does_not_need_a_large_spectrum():
    side = costs.best_side(costs.Job((4, 512, 128, 128), 512, 5, 1, 3, False), torch.float32, "cpu")
    groups, each = Tiling.of(5, 1, (128, 128), side).planes
    assert groups * each * 512**2 <= 2**26
