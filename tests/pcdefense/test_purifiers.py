"""The mixture, the sparse coder and the filters, against the optimisation that each solves or against a peer."""

import numpy as np
import pytest
import scipy.ndimage
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFilter
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import neurobust
from neurobust import InputError, evaluate
from neurobust.assets import MNIST_SAMPLE
from neurobust.attacks import BPDA, PGD, Adaptive, BranchSearch
from neurobust.data import Npz
from neurobust.networks import FCnet
from opl import AKOrN
from pcdefense import (
    BoxBlur,
    GaussianBlur,
    MaxFilter,
    MedianFilter,
    MinFilter,
    Mixture,
    ModeFilter,
    Noise,
    PCnet,
    PCnetPurifier,
    Purifier,
    SparseCoder,
    Threshold,
)


def fitted(purifier, images, labels=None):
    purifier.to(images).fit(images, labels)
    return purifier


@pytest.fixture(scope="module")
def mixture(digits):
    torch.manual_seed(0)
    return fitted(Mixture(components=2, latents=12, rounds=1), *digits.train[:3000])


def test_a_mixtures_energy_is_the_least_over_its_latents(device):
    """E_k = min_z (|x - m - U z|^2 + L sum_j z_j^2 / s_j) / 2, by least squares."""
    images = torch.rand(90, 1, 3, 4, dtype=torch.float64, device=device)
    net = fitted(Mixture((1, 3, 4), 3, 2, 4, 0.1, release_weight=0.1), images, torch.arange(90, device=device) % 3)
    pixels, energies, predictions = images.flatten(1), [], []
    for mean, directions, variances in zip(net.means, net.directions, net.variances, strict=True):
        system, wanted = torch.cat([directions.T, (0.1 / variances).sqrt().diag()]), F.pad(pixels - mean, (0, 4)).T
        latents = torch.linalg.lstsq(system, wanted).solution
        energies.append((system @ latents - wanted).square().sum(0) / 2)
        predictions.append(mean + latents.T @ directions)
    energies = torch.stack(energies, 1)
    assert_close(net.energies(images), energies)
    winners = torch.stack(predictions)[energies.argmin(1), torch.arange(90)]
    assert_close(net.purify(images), winners.clamp(0, 1).view_as(images))
    net.release_weight = 1e12
    assert_close(net.purify(images).flatten(1), net.means[energies.argmin(1)])
    assert_close(net(images)[:, 1], net.temperature * (-energies[:, 2:4] / net.temperature).logsumexp(1))


def test_a_mixture_finds_planted_lines():
    centres, lines = torch.tensor([0.25, 0.75]).view(2, 1, 1), F.normalize(torch.randn(2, 1, 16), dim=2)
    along = 0.1 * torch.randn(2, 100, 1)
    net = fitted(Mixture((1, 4, 4), 1, 2, 1), (centres + along * lines).view(200, 1, 4, 4), torch.zeros(200).long())
    order = net.means.mean(1).argsort()
    assert_close((net.directions[order] * lines).sum(2).abs(), torch.ones(2, 1))
    assert_close(net.variances[order], along.var(1, correction=0))


def test_a_mixture_takes_fewer_images_than_components_but_no_empty_class():
    images = torch.rand(3, 1, 4, 4)
    assert_close(fitted(Mixture((1, 4, 4), 2, 5, 30), images, torch.tensor([0, 1, 1])).purify(images), images)
    with pytest.raises(InputError, match=r"counts by class are \[1, 0, 2\]"):
        fitted(Mixture((1, 4, 4), 3), images, torch.tensor([0, 2, 2]))


def test_a_mixtures_own_attacks_find_what_its_gradient_hides(mixture, cnn, digits):
    pgd = PGD(10)
    attacks = {"pgd": pgd, "bpda": BPDA(pgd), "energies": Adaptive("the energies", pgd), "own": BranchSearch(8, 2, 10)}
    report = evaluate(PCnetPurifier(cnn, mixture), *digits.test[:64], attacks, "l2", 1.5)
    left = {row["name"]: row["accuracy"]["value"] for row in report.record["attacks"]}
    assert report.clean_accuracy > 0.9
    assert max(left["energies"], left["own"]) < min(left["pgd"], left["bpda"]) - 0.05


def test_the_audit_attacks_each_hard_part_of_stacked_purifiers(mixture, cnn, digits):
    model = PCnetPurifier(PCnetPurifier(cnn, mixture), Threshold())
    names = {row["name"] for row in evaluate(model, *digits.test[:3], eps=0.01, effort=0.002).record["attacks"]}
    assert {"Branch search", "Pixel flips", "Pixel flips: the energies"} <= names


@pytest.mark.parametrize("concavity", [0, 0.4])
def test_the_sparse_coder_is_the_mean_of_each_patchs_least_energy(concavity, device):
    images = torch.rand(6, 2, 5, 7, dtype=torch.float64, device=device)
    net, patches = fitted(SparseCoder(2, 3, 0.2, concavity), images), F.unfold(images, 3).mT
    atoms, moment = net.filters.flatten(1), patches.flatten(0, 1).T @ patches.flatten(0, 1)
    assert_close(atoms @ moment @ atoms.T, torch.linalg.eigvalsh(moment).flip(0).diag(), rtol=0, atol=1e-4)
    codes = torch.zeros_like(patches)
    for _ in range(80):  # ISTA on the lasso, less the Huber function that bends it into this prior
        bend = F.pad((concavity * codes[..., 1:]).clamp(-0.2, 0.2), (1, 0))
        codes = codes + 0.5 * ((patches - codes @ atoms) @ atoms.T + bend)
        codes[..., 1:] = F.softshrink(codes[..., 1:], 0.5 * 0.2)
    total, cover = (F.fold(each.mT, (5, 7), 3) for each in (codes @ atoms, torch.ones_like(patches)))
    assert_close(net.purify(images), (total / cover).clamp(0, 1))
    sizes = codes[..., 1:].abs()
    prior = torch.where(concavity * sizes < 0.2, 0.2 * sizes - concavity * sizes**2 / 2, 0.02 / max(concavity, 1e-9))
    assert_close(net.energy(images), (patches - codes @ atoms).square().sum((1, 2)) / 2 + prior.sum((1, 2)))


@settings(max_examples=15)
@given(st.integers(1, 7), st.integers(1, 7), st.integers(1, 2), st.floats(0.2, 1.5))
def test_the_filters_are_scipys(height, width, radius, deviation):
    images = torch.rand(2, 3, height, width, dtype=torch.float64)
    peers = {BoxBlur: "uniform", MedianFilter: "median", MinFilter: "minimum", MaxFilter: "maximum"}
    for ours, name in peers.items():
        peer = getattr(scipy.ndimage, f"{name}_filter")(images.numpy(), 2 * radius + 1, mode="nearest", axes=(2, 3))
        assert_close(ours(radius).purify(images), torch.from_numpy(peer))
    blur = GaussianBlur(deviation)
    peer = scipy.ndimage.gaussian_filter(images.numpy(), deviation, mode="nearest", radius=blur.radius, axes=(2, 3))
    assert_close(blur.purify(images), torch.from_numpy(peer))


def test_the_mode_filter_is_pillows_away_from_the_edges(device):
    pixels = (51 * torch.randint(6, (30, 30))).byte()
    peer = torch.from_numpy(np.array(Image.fromarray(pixels.numpy()).filter(ImageFilter.ModeFilter(3))))
    ours = ModeFilter().purify(pixels[None, None].to(device) / 255)[0, 0].cpu()
    assert_close(ours[1:-1, 1:-1], peer[1:-1, 1:-1] / 255)


def test_the_threshold_and_the_noise_do_as_they_say():
    assert Threshold(0.3).purify(torch.tensor([0.0, 0.29, 0.31, 1.0]).view(1, 1, 2, 2)).flatten().tolist() == [
        0,
        0,
        1,
        1,
    ]
    assert Noise(0.05).purify(torch.full((9, 1, 30, 30), 0.5)).std() == pytest.approx(0.05, rel=0.05)


@pytest.mark.parametrize("build", [lambda: Mixture(components=1, latents=2), lambda: SparseCoder(1), Threshold])
def test_a_purifier_fits_under_a_users_own_trainer_and_loader_and_stands_alone(build, cnn, digits, trainer, tmp_path):
    images, labels = digits.train[:200]
    model, loader, own = PCnetPurifier(cnn, build()), DataLoader(TensorDataset(images, labels), 64), trainer()
    own.fit(model, loader, loader)
    own.save_checkpoint(tmp_path / "pc.ckpt")
    twin = build()
    if not isinstance(twin, Threshold):
        twin.fit(images, labels)
    loaded = neurobust.load(tmp_path / "pc.ckpt")
    assert_close(loaded(images), model(images), rtol=0, atol=0)
    assert_close(loaded.purify(images), twin.purify(images), rtol=0, atol=0.1 if isinstance(twin, Mixture) else 0)


def test_a_pcnet_stands_in_front_of_an_akorn(cli, fit):
    network = ["--model.network.channels", 2, "--model.network.layers", 1, "--model.network.steps", 1]
    akorn = fit("opl/finetune-cifar10", "-c", "opl/ema", *network, "--trainer.limit_train_batches", 1) / "last.ckpt"
    small = ["--model.network.hidden", "[8]", "--model.network.clamp_time", 1]
    both = fit("pc/cifar10", *small, "--model.classifier", akorn) / "last.ckpt"
    model, alone, images = neurobust.load(both), neurobust.load(akorn), torch.rand(2, 3, 32, 32, requires_grad=True)
    assert isinstance(model.classifier, AKOrN)
    results = []
    for function in (model, lambda x: alone(model.purify(x))):
        torch.manual_seed(1)
        results.append((logits := function(images), torch.autograd.grad(logits[:, 0].sum(), images)[0]))
    assert_close(*results)
    assert results[0][1].abs().sum() > 0

    attack = ["--robustness.images", 2, "--robustness.effort", 0.002, "--robustness.draws", 2]
    record = neurobust.Report.load(cli("validate", "--ckpt_path", both, *attack)).record
    assert (record["name"], record["model"]["random"]) == ("PCnetPurifier (PCnet, AKOrN)", True)
    assert record["model"]["weights_in_use"].startswith("EMA")


def test_a_classifiers_checkpoint_is_read_once(fit, monkeypatch):
    path, reads, load = fit("baseline/fc-mnist") / "last.ckpt", [], torch.load
    monkeypatch.setattr(torch, "load", lambda file, **more: reads.append(file) or load(file, **more))
    PCnetPurifier(path)
    assert reads == [path]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Mixture().purify(torch.rand(1, 1, 28, 28)), "no weights yet"),
        (lambda: SparseCoder().purify(torch.rand(1, 3, 8, 8)), "no weights yet"),
        (lambda: SparseCoder().fit(torch.rand(1, 3, 8, 3), None), "patch_size is 4"),
        (lambda: SparseCoder().fit(torch.rand(1, 1, 8, 8), None), r"shape \(3, height, width\)"),
        (lambda: Mixture(prior_weight=0), "prior_weight must be"),
        (lambda: PCnet().purify(torch.rand(1, 28, 28)), r"shape \(1, 28, 28\)"),
        (lambda: BoxBlur().purify(torch.zeros(1, 1, 4, 4, dtype=torch.uint8)), "float images"),
        (lambda: BoxBlur()(torch.rand(1, 1, 4, 4)), "classifies nothing"),
        (lambda: Threshold(128), "level must be"),
        (lambda: PCnetPurifier(network=SparseCoder()), "Give --model.classifier"),
        (lambda: PCnetPurifier(FCnet(), FCnet()), "must be of type Purifier"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(InputError, match=message):
        call()


class Gain(Purifier):
    def __init__(self, detached=False):
        super().__init__()
        self.gain, self.detached = torch.nn.Parameter(torch.tensor(0.02)), detached

    def purify(self, images):
        return (self.gain.detach() if self.detached else self.gain) * images


def test_a_users_purifier_learns_its_weights_and_the_classifier_stays_as_it_was(cnn, trainer, digits):
    model, before = PCnetPurifier(cnn, Gain(), learning_rate=0.05), cnn.dense[1].weight.clone()
    images, labels = digits.test[:200]
    assert (model(images).argmax(1) == labels).float().mean() < 0.6
    trainer(max_steps=20, limit_val_batches=0).fit(model, Npz(MNIST_SAMPLE, batch_size=32))
    assert (model(images).argmax(1) == labels).float().mean() > 0.9
    assert torch.equal(cnn.dense[1].weight, before) and cnn.dense[1].weight.grad is None
    with pytest.raises(InputError, match="No gradient reaches"):
        trainer(max_steps=1, limit_val_batches=0).fit(PCnetPurifier(cnn, Gain(True)), Npz(MNIST_SAMPLE))
