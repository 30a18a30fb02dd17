"""The work that speed.py times. A task gives a builder for each of our ways to do it, and one for the plain way."""

import contextlib
import io
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from measuring import Job
from torch import Tensor, nn
from torch.utils.data import DataLoader, default_collate
from torchattacks import EOTPGD
from twins import PlainAKOrN
from twins import augmentation as plain_data

import neurobust
from neurobust.attacks import PGD
from neurobust.cli import main
from neurobust.data import Npz
from neurobust.data.augmentation import plain_view
from neurobust.runtime.devices import exact_float32, has_bfloat16
from neurobust.runtime.products import cpu_multiplies
from opl import AKOrN, AKOrNClassifier, XPhiNetPretrain
from opl.xphinet import XPhiNet

Rivals = dict[str, Callable[[], Job]]


@dataclass(frozen=True)
class Case:
    """The model and the size of one row. `steps` is the length of a fit, and `folder` is for scratch files."""

    channels: int
    oscillator_dim: int
    batch: int
    steps: int
    device: torch.device
    folder: Path

    def plain(self) -> PlainAKOrN:
        torch.manual_seed(0)
        model = PlainAKOrN(self.channels, self.oscillator_dim)
        model.out.bias.data[0] += 2  # no attack can then move it off class 0, so none of ours gets to stop early
        return model.to(self.device)

    def ours(self) -> AKOrN:
        return AKOrN.from_reference(self.plain().state_dict(), self.oscillator_dim).to(self.device)

    def pixels(self, count: int) -> tuple[Tensor, Tensor]:
        """Smooth random uint8 images and their labels. No timing depends on what they show."""
        seed = torch.Generator().manual_seed(0)
        coarse = torch.randint(256, (count, 3, 8, 8), dtype=torch.uint8, generator=seed)
        return F.interpolate(coarse, 32, mode="bilinear").contiguous(), torch.arange(count) % 10

    def images(self) -> tuple[Tensor, Tensor]:
        pixels, labels = self.pixels(self.batch)
        return pixels.to(self.device) / 255, labels.to(self.device)

    def mixed(self, enabled: bool) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled)

    @property
    def has_bfloat16(self) -> bool:
        return cpu_multiplies(torch.bfloat16) if self.device.type == "cpu" else has_bfloat16(self.device)

    def in_each_precision(self, name: str, build: Callable[[bool], Job]) -> Rivals:
        """In float32 and, if the device has the instructions, under autocast."""
        mixed = {f"{name} in bf16-mixed": partial(build, True)} if self.has_bfloat16 else {}
        return {name: partial(build, False), **mixed}

    def command(self, *words: object) -> None:
        """Runs the real command in this process, so that neither side is charged for importing torch."""
        trainer = {"accelerator": self.device.type, "devices": 1, "default_root_dir": self.folder}
        words += (
            *(f"--trainer.{name}={value}" for name, value in trainer.items()),
            "--trainer.enable_progress_bar=false",
        )
        with contextlib.redirect_stdout(io.StringIO()):
            main([str(word) for word in words])


def gradient(case: Case) -> Rivals:
    def build(make: Callable[[], nn.Module], mixed: bool) -> Job:
        model, images = make().eval(), case.images()[0].requires_grad_()

        def job() -> None:
            with case.mixed(mixed):
                logits = model(images)
            torch.autograd.grad(logits[:, 0].sum(), images)

        return job

    images = case.images()[0][:16]
    state = torch.randn(len(images), case.channels, 32, 32, device=case.device)
    with torch.no_grad(), exact_float32():
        error = (case.ours()(images, state) - case.plain().eval()(images, state)).abs().max()
    served = "" if case.device.type == "cuda" or case.has_bfloat16 else ", served in float32"
    return {
        f"forward and input gradient, logits within {error:.0e}": partial(build, case.ours, False),
        f"the same under autocast{served}": partial(build, case.ours, True),
        "plain": partial(build, case.plain, False),
    }


def _descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def _primed(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """With its state in memory, as in every step of a run but the first."""
    _descend(optimizer, sum(0 * weight.sum() for weight in optimizer.param_groups[0]["params"]))
    return optimizer


def finetuning(case: Case) -> Rivals:
    images, labels = case.images()

    def ours(mixed: bool) -> Job:
        method = AKOrNClassifier(case.ours()).train()
        optimizer = _primed(method.configure_optimizers())

        def job() -> None:
            with case.mixed(mixed):
                loss = F.cross_entropy(method(images), labels)
            _descend(optimizer, loss)

        return job

    def plain() -> Job:
        model = case.plain()
        optimizer = _primed(torch.optim.Adam(model.parameters(), 1e-4))
        return lambda: _descend(optimizer, F.cross_entropy(model(images), labels))

    return {**case.in_each_precision("fine-tuning step", ours), "plain": plain}


def pretraining(case: Case) -> Rivals:
    images = case.images()[0]

    def loss_of(xphinet: XPhiNet) -> Tensor:
        terms = xphinet(images, images, images)
        return (terms["cosine"] + 0.5 * terms["squared_error"]).mean()

    def ours(mixed: bool) -> Job:
        method = XPhiNetPretrain(case.ours()).to(case.device).train()
        optimizer = _primed(method.configure_optimizers())

        def job() -> None:
            with case.mixed(mixed):
                loss = loss_of(method.xphinet)
            _descend(optimizer, loss)
            method.update_averages(0)

        return job

    def plain() -> Job:
        xphinet = XPhiNet(case.plain(), 2048).to(case.device)
        xphinet.encoder.backbone.out.requires_grad_(False)
        optimizer = _primed(torch.optim.Adam([weight for weight in xphinet.parameters() if weight.requires_grad], 1e-4))

        def job() -> None:
            _descend(optimizer, loss_of(xphinet))
            for slow, fast in zip(xphinet.slow_encoder.parameters(), xphinet.encoder.parameters(), strict=True):
                slow.data = 0.99 * slow.data + 0.01 * fast.data

        return job

    return {**case.in_each_precision("pretraining step", ours), "plain": plain}


def fit(case: Case) -> Rivals:
    """From data on disk to a checkpoint on disk, with the paper's augmentation and no validation."""
    pixels, labels = case.pixels(max(case.batch * case.steps, 10))
    np.savez(case.folder / "train.npz", train_x=pixels, train_y=labels)

    def ours() -> None:
        network = [f"--model.network.channels={case.channels}", f"--model.network.oscillator_dim={case.oscillator_dim}"]
        data = ["--data=Npz", f"--data.root={case.folder}/train.npz", f"--data.batch_size={case.batch}"]
        case.command(
            "fit", "-c", "opl/finetune-cifar10", *network, *data, "--data.held_out=0", "--trainer.max_epochs=1"
        )

    def plain() -> None:
        model, split = case.plain(), Npz(case.folder / "train.npz", held_out=0).train_split
        optimizer = torch.optim.Adam(model.parameters(), 1e-4)
        data = plain_data.PlainImages(split.images, split.labels, plain_data.finetuning)
        for images, classes in DataLoader(data, case.batch, shuffle=True, num_workers=1, drop_last=True):
            _descend(optimizer, F.cross_entropy(model(images.to(case.device)), classes.to(case.device)))
        torch.save([model.state_dict(), optimizer.state_dict()], case.folder / "plain.pt")

    return {f"`fit`, {case.steps} steps": lambda: ours, "plain": lambda: plain}


def attack(case: Case) -> Rivals:
    """PGD with its default steps and draws. Only our side also probes the gradient and scores on many draws."""
    pgd, images = PGD(), case.images()[0]
    labels = images.new_zeros(case.batch, dtype=torch.long)

    def evaluate() -> Job:
        return partial(neurobust.evaluate, case.ours(), images, labels, "pgd", progress=False)

    def validate() -> Job:
        pixels, classes = case.pixels(10)
        data = {"train_x": pixels, "train_y": classes, "test_x": case.pixels(case.batch)[0], "test_y": labels.cpu()}
        np.savez(case.folder / "test.npz", **data)
        torch.save(case.plain().state_dict(), case.folder / "model.pth")
        model = ["--weights", case.folder / "model.pth", f"--model.network.oscillator_dim={case.oscillator_dim}"]
        words = ["-c", "opl/finetune-cifar10", "-c", "eval/pgd", "--data=Npz", f"--data.root={case.folder}/test.npz"]
        return partial(case.command, "validate", *words, *model)

    def plain() -> Job:
        return partial(EOTPGD(case.plain().eval(), steps=pgd.steps, eot_iter=pgd.draws), images, labels)

    return {"PGD-EoT through `evaluate`": evaluate, "PGD-EoT through `validate`": validate, "plain": plain}


def _augmentation(case: Case, name: str, ours: Callable[[Tensor], object], transform: Callable) -> Rivals:
    """From uint8 images to a batch of views: plain on one core, and ours on one core or on the GPU."""
    pixels, labels = case.pixels(case.batch)
    on_device, data = pixels.to(case.device), plain_data.PlainImages(pixels, labels, transform)

    def on_one_core(work: Callable[..., object], source: object) -> None:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        work(source)
        torch.set_num_threads(threads)

    return {
        name: lambda: partial(on_one_core, lambda batch: ours(batch / 255), on_device),
        "plain": lambda: partial(on_one_core, lambda each: default_collate([each[i] for i in range(case.batch)]), data),
    }


def finetuning_views(case: Case) -> Rivals:
    augment = AKOrNClassifier(AKOrN(2)).augmentation
    return _augmentation(case, "fine-tuning augmentation", augment, plain_data.finetuning)


def pretraining_views(case: Case) -> Rivals:
    augment = XPhiNetPretrain(AKOrN(2), 4).augmentation
    return _augmentation(
        case, "pretraining augmentation", lambda x: (augment(x), augment(x), plain_view(x)), plain_data.pretraining
    )
