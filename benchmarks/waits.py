"""Counts how often the host waits for a GPU in each kind of step. The GPU idles while the host then catches up.

python benchmarks/waits.py

It counts operations and times nothing, so the models are tiny.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import neurobust
from neurobust.assets import MNIST_SAMPLE
from neurobust.attacks import PGD, Square
from neurobust.data import Npz
from neurobust.data.augmentation import Augmentation
from neurobust.networks import CNN
from opl import AKOrN
from pcdefense import PCnet, PCnetPurifier

_STEPS = 16
_VIEWS = Augmentation(0.2, 2, True, 1.0, 0.2, True)
# The host needs the result of these, or its size, or whether they succeeded.
_READ = {"_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount", "_linalg_check_errors"}
_READ |= {"_unique2", "unique_dim", "unique_consecutive", "_linalg_eigh", "_linalg_svd"}
_INDEXED = {"index", "index_put", "index_put_", "_index_put_impl_"}


class Waits(TorchDispatchMode):
    """Counts the operations in its block that read from a GPU, or copy to or from it and block."""

    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        result = op(*args, **kwargs)
        if name in ("_to_copy", "copy_"):
            source, unblocked = (args[1], any(args[2:])) if name == "copy_" else (args[0], kwargs.get("non_blocking"))
            self.count += isinstance(source, Tensor) and source.is_cpu != result.is_cpu and not unblocked
        elif name in _INDEXED and not args[0].is_cpu:  # a mask must be counted, and the host's indices copied
            self.count += any(each is not None and (each.is_cpu or each.dtype == torch.bool) for each in args[1])
        elif name in _READ:
            self.count += not args[0].is_cpu
        return result


def waits_in(work: Callable[[], object]) -> int:
    with Waits() as waits:
        work()
    return waits.count


class Unbreakable(nn.Module):
    """Always answers class 0, so no attack ends early."""

    def __init__(self, inner: nn.Module | None = None) -> None:
        super().__init__()
        self.inner, self.linear = inner, nn.Linear(16, 3)
        self.linear.bias.data[0] = 3

    def forward(self, images: Tensor) -> Tensor:
        return self.linear((images if self.inner is None else self.inner.purify(images)).flatten(1))


def _problem(model: nn.Module) -> tuple[nn.Module, Tensor, Tensor]:
    return model.cuda().eval(), torch.rand(4, 1, 4, 4), torch.zeros(4, dtype=torch.long)


def _pcnet(*shape: int) -> PCnet:
    return PCnet(shape, hidden=(5, 4, 3, 2), training_time=0.2, clamp_time=0.4, release_time=0.4)


def _attack_step(attack: Callable[[int], Any], inner: nn.Module | None = None) -> float:
    """What further steps add, so that setting up is left out."""
    problem = _problem(Unbreakable(inner))
    attack(1)(*problem)
    short, long = (waits_in(partial(attack(steps), *problem)) for steps in (_STEPS, 2 * _STEPS))
    return (long - short) / _STEPS


def _audit_step() -> float:
    """What more effort adds, for each further call of the model."""
    model, images, labels = _problem(Unbreakable())
    calls, totals = [], []
    model.register_forward_hook(lambda *_: calls.append(None))
    for effort in (0.1, 0.3):
        waits = waits_in(partial(neurobust.evaluate, model, images, labels, effort=effort, progress=False))
        totals.append((waits, len(calls)))
        calls.clear()
    return (totals[1][0] - totals[0][0]) / (totals[1][1] - totals[0][1])


def _pass(model: nn.Module, method: str) -> float:
    """Forward and back, after a first pass has filled the caches."""
    run, images = getattr(model.cuda().eval(), method), torch.rand(2, 1, 4, 4, device="cuda", requires_grad=True)
    run(images).sum().backward()
    return waits_in(lambda: run(images).sum().backward())


class _Marks(Callback):
    def __init__(self, waits: Waits) -> None:
        self.waits, self.counts = waits, list[int]()

    def on_train_batch_start(self, *_: Any) -> None:
        self.counts.append(self.waits.count)


def _training_step(method: Any) -> float:
    """A whole turn of Lightning's loop, with loading and logging."""
    marks = _Marks(Waits())
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    trainer = Trainer(accelerator="cuda", devices=1, max_steps=10, limit_val_batches=0, callbacks=[marks], **quiet)
    with marks.waits:
        trainer.fit(method, Npz(MNIST_SAMPLE, batch_size=2, held_out=0, train_images=32))
    return (marks.counts[9] - marks.counts[1]) / 8


KINDS: dict[str, Callable[[], float]] = {
    "PGD step": lambda: _attack_step(lambda steps: PGD(steps=steps)),
    "Square step, of four queries": lambda: _attack_step(lambda steps: Square(queries=4 * steps)),
    "audit step": _audit_step,
    "PCnet pass": lambda: _pass(_pcnet(1, 4, 4), "purify"),
    "PGD step through a PCnet": lambda: _attack_step(lambda steps: PGD(steps=steps), _pcnet(1, 4, 4)),
    "AKOrN pass": lambda: _pass(AKOrN(2, steps=1, in_channels=1), "forward"),
    "training step": lambda: _training_step(neurobust.Classifier(CNN(channels=(2,), hidden=(4,)), augmentation=_VIEWS)),
    "PCnet training step": lambda: _training_step(PCnetPurifier(network=_pcnet(1, 28, 28))),
}


def count(kind: str) -> float:
    torch.manual_seed(0)
    return KINDS[kind]()


if __name__ == "__main__":
    logging.disable(logging.INFO)
    print("| step | waits |\n|---|---|")
    for kind in KINDS:
        print(f"| {kind} | {count(kind):.2f} |", flush=True)
