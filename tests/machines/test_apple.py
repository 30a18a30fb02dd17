"""Nothing asks the model's device for what Apple's MPS lacks. CUDA plays its part, to tell it from the host."""

import io

import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from neurobust import evaluate
from neurobust.attacks import PGD, Distilled, Square
from neurobust.callbacks import KNNProbe
from neurobust.data import CIFAR10
from neurobust.networks import CNN
from opl import AKOrN, AKOrNClassifier, XPhiNetPretrain
from pcdefense import Mixture, PCnet, PCnetPurifier, SparseCoder, filters

pytestmark = pytest.mark.usefixtures("cuda")

WIDE = (torch.float64, torch.complex128)
# Of the operations to which torch 2.11's native_functions.yaml gives no MPS kernel, those that such work might use.
MISSING = {
    *("_linalg_eigh", "_linalg_eigvals", "linalg_eig", "linalg_eigvals", "_linalg_svd", "linalg_qr", "geqrf", "ormqr"),
    *("linalg_lstsq", "linalg_lu_solve", "linalg_ldl_factor_ex", "linalg_matrix_exp", "_cholesky_solve_helper"),
    *("_cdist_backward", "_pdist_forward", "grid_sampler_2d_backward", "_adaptive_avg_pool3d", "channel_shuffle"),
    *("_upsample_bilinear2d_aa_backward", "_upsample_bicubic2d_aa_backward", "_assert_async", "_int_mm"),
    *("mode", "take", "put_", "index_reduce", "segment_reduce", "nonzero_static", "heaviside", "frexp", "logspace"),
    *("poisson", "binomial", "_standard_gamma", "_sample_dirichlet"),
}


class Apple(TorchDispatchMode):
    """It keeps a list, since the audit passes over a repair that raises."""

    def __init__(self):
        super().__init__()
        self.refused, self.on_device = set(), 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        parts = (each if isinstance(each, list | tuple) else [each] for each in (result, *args))
        tensors = [each for part in parts for each in part if isinstance(each, torch.Tensor)]
        if any(each.is_cuda for each in tensors):
            self.on_device += 1
            if name in MISSING or any(each.is_cuda and each.dtype in WIDE for each in tensors):
                self.refused.add(name)
            if name == "_to_copy" and result.dtype in WIDE:  # MPS would widen before it copies
                self.refused.add(name)
        return result


@pytest.fixture
def apple():
    with Apple() as mode:
        yield mode
    assert mode.on_device and not mode.refused


@pytest.mark.parametrize(
    "work", [torch.Tensor.double, torch.linalg.eigh, torch.linalg.qr, lambda x: x.to("cpu", torch.float64)]
)
def test_the_watch_sees_what_mps_lacks(work):
    with Apple() as on_device:
        work(torch.eye(2).cuda())
    with Apple() as on_host:
        work(torch.eye(2).cuda().cpu())
    assert on_device.refused and not on_host.refused


def through_jpeg(images):
    def compressed(pixels):
        Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG")
        return torch.tensor(list(Image.open(file).tobytes()))

    pixels = (255 * images.detach()).byte().permute(0, 2, 3, 1).cpu().numpy()
    return torch.stack([compressed(each).view(each.shape) for each in pixels]).permute(0, 3, 1, 2).to(images) / 255


class Behind(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.net = step, nn.Sequential(nn.Conv2d(3, 2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    def forward(self, images):
        return self.net(self.step(images))


@pytest.mark.parametrize("step", [lambda x: x + torch.randn_like(x) / 10, through_jpeg], ids=["random", "jpeg"])
def test_the_audit(step, apple):
    model, images = Behind(step).cuda().eval(), torch.rand(2, 3, 8, 8)
    labels = model(images.cuda()).argmax(1).cpu()
    assert evaluate(model, images, labels, eps=1e-3, effort=0.01, draws=2, progress=False).clean_accuracy > 0


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_the_surrogate_square_and_the_sweeps(norm, apple):
    model, images = Behind(nn.Identity()).cuda().eval(), torch.rand(2, 3, 8, 8)
    attacks = {
        "surrogate": Distilled(queries=32, rounds=2, epochs=1, width=2, pgd=PGD(steps=1)),
        "square": Square(queries=4),
    }
    labels = model(images.cuda()).argmax(1).cpu()
    report = evaluate(model, images, labels, attacks, norm, 1e-4, 0, images, noise_sweep=[0.1], progress=False)
    assert len(report.typed.attacks) == 2


def tiny_akorn():
    net = AKOrN(2, steps=1, layers=1)
    net.oscillators[0].coupling.tile_side = 32  # the transforms' matrices are made in float64
    return net


def purifier(network):
    return PCnetPurifier(CNN((3, 32, 32), channels=(2,), hidden=(4,)), network)


METHODS = {
    "PCnet": lambda: purifier(PCnet((3, 32, 32), hidden=(4,), training_time=0.2, clamp_time=0.4, release_time=0.4)),
    "sparse coder": lambda: purifier(SparseCoder(patch_size=2)),
    "Muon": lambda: AKOrNClassifier(tiny_akorn(), optimizer="muon", ema_decay=0.5),
    "X-PhiNet": lambda: XPhiNetPretrain(tiny_akorn(), projection_dim=4, orientation_ratio=0.1),
}


@pytest.mark.parametrize("name", METHODS)
def test_a_fit(name, apple, trainer, data_root):
    runner = trainer(accelerator="cuda", devices=1, callbacks=[KNNProbe(4, 1)] * (name == "X-PhiNet"))
    runner.fit(METHODS[name](), CIFAR10(data_root, batch_size=4, held_out=4, train_images=4))
    assert runner.global_step == 1


def test_the_mixture_the_filters_and_their_traces(apple):
    images, mixture = torch.rand(4, 1, 4, 4).cuda().requires_grad_(), Mixture((1, 4, 4), 2, 1, 1, rounds=1).cuda()
    mixture.fit(images.detach(), torch.arange(4).cuda() % 2)
    pcnet = PCnet((1, 4, 4), hidden=(2,), clamp_time=0.4, release_time=0.4).cuda()
    for each in (mixture, pcnet, filters.GaussianBlur(), filters.MedianFilter(), filters.MinFilter()):
        assert torch.autograd.grad(each.purify(images).sum(), images)[0].any()
        assert each.trace(images).images.is_cuda
    assert filters.ModeFilter().purify(images).is_cuda
