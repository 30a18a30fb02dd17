"""Differentiable copies of steps that run outside torch, against the real steps."""

import io
import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from scipy import ndimage
from torch import nn
from torch.testing import assert_close

from neurobust import evaluate
from neurobust.attacks import Target
from neurobust.inspection.repairs import Repair
from neurobust.inspection.rules import Cut, HardStep, Jpeg, Opened, Quiet, RankFilter, Staircase, ThroughNumPy, jpeg
from neurobust.inspection.rules.staircase import staircase
from tests.inspection.test_repairs import Behind, gradient_of
from tests.miniature import Linear


def pictures(channels=3, height=20, width=24):
    smooth = F.interpolate(torch.rand(3, channels, 4, 4), (height, width), mode="bilinear")
    return (255 * (0.2 + 0.5 * smooth + 0.1 * torch.rand_like(smooth))).round() / 255


def compressed(images, qualities=(75, 75, 75), **settings):
    decoded = []
    for pixels, quality in zip((255 * images).round().byte().permute(0, 2, 3, 1).numpy(), qualities, strict=False):
        Image.fromarray(pixels.squeeze()).save(file := io.BytesIO(), "JPEG", quality=quality, **settings)
        decoded.append(np.asarray(Image.open(file)).reshape(pixels.shape))
    return torch.tensor(np.stack(decoded)).permute(0, 3, 1, 2) / 255


@pytest.mark.parametrize(
    ("channels", "codec"),
    [
        (3, compressed),
        (1, compressed),
        (3, lambda x: compressed(x, (20, 50, 90))),
        (3, lambda x: compressed(x, subsampling=0)),
        (3, lambda x: compressed(x.flip(1)).flip(1)),
    ],
)
def test_the_copy_of_jpeg_finds_the_codecs_settings(channels, codec, device):
    before = pictures(channels)
    after = codec(before)
    copy = jpeg._twin(before.to(device), after.to(device), 0.1).cpu()
    assert (copy - after).square().mean() < 0.15 * (before - after).square().mean()


def outside(function):
    return lambda x: torch.from_numpy(function(x.detach().cpu().numpy())).to(x.device)


def gradients(function, images, *rules):
    target = Target.of(Behind(function, nn.Flatten()), images, 8)
    return [Repair((Cut(), *each)).applied(target) for each in ((), *((rule,) for rule in rules))]


@pytest.mark.parametrize("step", [lambda x: ndimage.gaussian_filter(x, (0, 0, 1, 1)), np.sqrt])
def test_no_copy_stands_in_for_another_step(step, digits):
    images = (digits.test[:3][0] + 0.1 * torch.rand(3, 1, 28, 28)).clamp(0, 1)
    plain, *copies = (gradient_of(each, images)[1] for each in gradients(outside(step), images, Jpeg(), RankFilter()))
    assert all(torch.equal(plain, each) for each in copies)


@pytest.mark.parametrize("side", [3, 5])
def test_a_cold_copy_of_a_median_filter_has_the_medians_gradient(side, device):
    images = (pictures() + 0.004 * torch.rand(3, 3, 20, 24)).to(device).requires_grad_()
    step = outside(lambda x: ndimage.median_filter(x, (1, 1, side, side), mode="nearest"))
    guide = gradients(step, images.detach(), RankFilter(1e-7))[1]
    windows = F.unfold(F.pad(images, [side // 2] * 4, "replicate"), side).view(3, 3, side**2, -1)
    (expected,) = torch.autograd.grad(windows.median(2).values.sum(), images)
    assert_close(guide.gradient(images.detach(), lambda logits, index: logits.sum(1))[1], expected)


def test_a_staircase_runs_from_rounding_to_the_identity():
    x = torch.arange(-20, 20) / 7
    assert_close(staircase(x, 1e-3), x.round())
    assert_close(staircase(x, 30), x, atol=1e-3, rtol=0)


@pytest.mark.parametrize(("rounding", "jump"), [(torch.round, 0.5), (torch.floor, 1.0), (torch.ceil, 1.0)])
def test_the_slope_of_rounding_lies_at_its_jump(rounding, jump):
    images = (jump + torch.tensor([0.01, 0.45])).repeat(3, 1, 2, 1) / 2
    target = Target.of(Behind(lambda x: rounding(2 * x), nn.Flatten()), images, 8)
    guide = Repair((Staircase(), HardStep(0))).applied(target)
    near, far = guide.gradient(images, lambda logits, index: logits.sum(1))[1][0, 0, 0]
    assert near > 4 and far < 0.5


def test_the_audit_gets_further_through_jpeg_than_the_identity_does():
    torch.manual_seed(1)
    net, images = nn.Sequential(nn.Flatten(), nn.Linear(480, 2, bias=False)), pictures(1).repeat(4, 1, 1, 1)
    model = Behind(lambda x: 40 * (compressed(x.detach(), [30] * len(x)) - 0.5), net)
    report = evaluate(model, images, model(images).argmax(1), "quick", eps=2 / 255, progress=False)
    assert "JPEG" in report.findings[0].bypassed


@pytest.mark.parametrize(("library", "draw"), [("random", random.random), ("numpy.random", np.random.rand)])
def test_a_draw_outside_torch_has_its_place_in_the_trace(library, draw):
    def scaled(x):
        factor = draw()
        return x * factor

    (site,) = Target.of(Behind(scaled, Linear(3)), torch.rand(4, 1, 6, 6), 8).trace.sites
    assert (site.rule, site.call, site.code) == (Quiet, library, "factor = draw()")


def test_the_trace_follows_numpy_into_new_tensor():
    model = Behind(lambda x: x.new_tensor(np.sqrt(x.detach().numpy())), Linear(3))
    assert Target.of(model, torch.rand(4, 1, 6, 6), 8).trace.shows(Cut)


def low_rank(x):
    u, s, vh = np.linalg.svd(x)
    s[..., 2:] = 0
    return (u * s[..., None, :]) @ vh


def low_rank_in_torch(x):
    u, s, vh = torch.linalg.svd(x)
    return (u[..., :2] * s[..., None, :2]) @ vh[..., :2, :]


def through_views(x):
    out = x.copy()
    for image in out:
        corner = image[:, :3, 1:]
        corner[:] = np.tanh(3 * corner) - image.mean(1)[:, None, 1:]
        image[:, 5, 5] = image[:, 0, 2]
        image *= image
    return out


def through_views_in_torch(x):
    out = x.clone()
    out[..., :3, 1:] = torch.tanh(3 * x[..., :3, 1:]) - x.mean(2)[..., None, 1:]
    out[..., 5, 5] = out[..., 0, 2]
    return out**2


def shuffled(x, library=np):
    flat = x.swapaxes(2, 3).reshape(len(x), -1)[:, [*range(35, -1, -1)]]
    return library.stack([library.roll(each, 2) for each in flat.clip(0.2, 0.9)]).reshape(x.shape) ** 2


def low_pass(x, library=np):
    spectrum = library.fft.fft2(x)
    spectrum[..., 2:5] = 0
    return library.abs(library.fft.ifft2(spectrum))


@pytest.mark.parametrize("back", [torch.from_numpy, torch.tensor])
@pytest.mark.parametrize(
    ("step", "twin"),
    [
        (low_rank, low_rank_in_torch),
        (through_views, through_views_in_torch),
        (shuffled, partial(shuffled, library=torch)),
        (low_pass, partial(low_pass, library=torch)),
    ],
)
def test_numpy_gets_the_gradient_of_the_same_code_in_torch(step, twin, back, device):
    net, images = Linear(3).to(device), torch.rand(3, 1, 6, 6, device=device)
    target = Target.of(Behind(lambda x: back(step(x.detach().cpu().numpy())).to(x), net), images, 8)
    logits, gradient = gradient_of(Repair((Cut(), ThroughNumPy())).applied(target), images)
    assert torch.equal(logits, target.logits(images))
    assert_close(gradient, gradient_of(Target.of(Behind(twin, net), images, 8), images)[1], atol=1e-4, rtol=1e-3)


class Misleading(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 3 * x.round() + x.square()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def test_a_custom_function_is_traced_and_opened(device):
    images = torch.rand(3, 1, 6, 6, device=device)
    target = Target.of(Behind(Misleading.apply, nn.Flatten()), images, 8)
    assert [(site.rule, site.call, site.custom) for site in target.trace.sites] == [(HardStep, "round", True)]
    logits, gradient = Repair((Opened(), HardStep(0))).applied(target).gradient(images, lambda z, index: z.sum(1))
    assert torch.equal(logits, target.logits(images))
    assert_close(gradient, 3 + 2 * images)


def test_a_soft_sign_has_the_values_of_a_tanh():
    images = torch.rand(3, 1, 6, 6)
    target = Target.of(Behind(lambda x: (x - 0.5).sign(), nn.Flatten()), images, 8)
    logits = gradient_of(Repair((HardStep(1),), soft_forward=True).applied(target), images)[0]
    assert_close(logits[0], ((images - 0.5) / (2 * (images - 0.5).square().mean().sqrt())).tanh().flatten(1))


@pytest.mark.parametrize(
    "step",
    [
        lambda a: 255 * a // 16 / 16,
        lambda a: np.round(a=a, decimals=1),
        lambda a: np.concatenate([a[:1], a[1:]], 0, np.empty(a.shape, a.dtype)),
    ],
)
def test_numpy_keeps_its_values_and_gets_a_gradient_however_it_is_called(step):
    images = torch.rand(3, 1, 6, 6)
    target = Target.of(Behind(lambda x: torch.from_numpy(step(x.detach().numpy())), nn.Flatten()), images, 8)
    logits, gradient = Repair((Cut(), ThroughNumPy())).applied(target).gradient(images, lambda z, index: z.sum(1))
    assert torch.equal(logits, target.logits(images))
    assert_close(gradient, torch.ones_like(images), atol=0.1, rtol=0)


@pytest.mark.parametrize(("slope", "kinds"), [(1, []), (0, ["detached"]), (-1, ["detached"])])
def test_a_custom_function_in_numpy_raises_a_finding_only_if_its_backward_pass_is_wrong(slope, kinds):
    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return torch.from_numpy(np.tanh(x.detach().numpy()))

        @staticmethod
        def backward(ctx, gradient):
            return slope * gradient * (1 - ctx.saved_tensors[0].tanh() ** 2)

    model, images = Behind(Tanh.apply, Linear(3)), torch.rand(12, 1, 6, 6)
    report = evaluate(model, images, model(images).argmax(1), "quick", eps=0.02)
    assert [finding.kind for finding in report.findings] == kinds
