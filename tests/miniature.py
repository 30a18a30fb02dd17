"""Writes tiny data sets of noise in the published file formats, and builds models with known answers."""

import gzip
import json
import pickle
import sys

import numpy as np
import pytest
import torch
from torch import nn

from neurobust.data.published import CORRUPTIONS
from opl import AKOrN

TINY_AKORN = ["--model.network.channels", 2, "--model.network.layers", 2, "--model.network.steps", 1]
QUICK = ["-c", "eval/pgd", "--robustness.effort", 0.1, "--robustness.images", 2]


def record_of(folder):
    return json.loads((folder / "report.json").read_text())


def pixels(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def idx(array):
    return bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes() + array.tobytes()


def write_mnist(root, train=40, test=10):
    folder = root / "MNIST" / "raw"
    folder.mkdir(parents=True)
    for name, count in (("train", train), ("t10k", test)):
        (folder / f"{name}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(pixels(count, 28, 28, seed=count))))
        (folder / f"{name}-labels-idx1-ubyte").write_bytes(idx(np.arange(count, dtype=np.uint8) % 10))


def write_cifar(root):
    def dump(path, content):
        path.parent.mkdir(exist_ok=True, parents=True)
        path.write_bytes(pickle.dumps(content, protocol=2))

    for seed, name in enumerate([*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]):
        dump(root / "cifar-10-batches-py" / name, {"data": pixels(8, 3072, seed=seed), "labels": list(range(8))})
    dump(root / "cifar-10-batches-py" / "batches.meta", {"label_names": list("abcdefghij")})
    for name, count in (("train", 30), ("test", 6)):
        labels = {"fine_labels": [99 - n for n in range(count)], "coarse_labels": [0] * count}
        dump(root / "cifar-100-python" / name, {"data": pixels(count, 3072), **labels})
    dump(root / "cifar-100-python" / "meta", {"fine_label_names": [f"class {n}" for n in range(100)]})


def write_corrupted(root, title):
    (root / title).mkdir(parents=True)
    np.save(root / title / "labels.npy", np.tile(np.arange(3, dtype=np.uint8), 5))
    for seed, kind in enumerate(CORRUPTIONS):
        np.save(root / title / f"{kind}.npy", pixels(15, 32, 32, 3, seed=seed))


def tiny_akorn(**settings):
    return AKOrN(**{"channels": 2, "steps": 1, "layers": 2, "in_channels": 1, **settings})


def write_all(root):
    write_mnist(root)
    write_cifar(root)
    write_corrupted(root, "CIFAR-10-C")
    write_corrupted(root, "CIFAR-100-C")


class Linear(nn.Module):
    """A linear classifier of 6 x 6 images, with Gaussian noise on its logits."""

    def __init__(self, classes=2, noise=0.0, channels=1):
        super().__init__()
        self.linear, self.noise = nn.Linear(36 * channels, classes, bias=False), noise

    def forward(self, images):
        logits = self.linear((images - 0.5).flatten(1))
        return logits + self.noise * torch.randn_like(logits) if self.noise else logits

    @torch.no_grad()
    def problem(self, count):
        """Images far from the edges of [0, 1], labelled as the noiseless model sees them."""
        channels = self.linear.in_features // 36
        images = 0.3 + 0.4 * torch.rand(count, channels, 6, 6, device=self.linear.weight.device)
        return images, self.linear((images - 0.5).flatten(1)).argmax(1)

    @torch.no_grad()
    def best_margin(self, images, labels, norm, eps):
        """max over rivals k of (w_k - w_y) x + eps |w_k - w_y|, in the dual norm."""
        gaps = self.linear.weight - self.linear.weight[labels, None]
        margins = (gaps * (images - 0.5).flatten(1)[:, None]).sum(2) + eps * gaps.norm(1 if norm == "linf" else 2, 2)
        return margins.scatter(1, labels[:, None], -torch.inf).amax(1)


SIMULATED = "fake_cuda" in sys.modules
not_simulated = pytest.mark.skipif(SIMULATED, reason="a simulated GPU loads torch first, and runs no compiler")


def on_host(checkpoint):
    """What a checkpoint holds, wherever it was trained."""
    return torch.load(checkpoint, map_location="cpu")
