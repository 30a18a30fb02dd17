"""What mixed precision does to AKOrN's learning and to its memory, on a GPU or imitating one on a CPU.

python benchmarks/precision.py learning --data DIR
python benchmarks/precision.py memory
"""

import argparse
import logging
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from lightning.pytorch import Trainer, seed_everything
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from neurobust.data import CIFAR10
from neurobust.data.augmentation import Augmentation
from opl import AKOrN, AKOrNClassifier, XPhiNetPretrain, akorn, kuramoto, readout
from opl.fast import costs, memory, planes
from opl.fast.spheres import Step

_PRODUCTS = ("mm", "bmm", "addmm", "convolution", "convolution_backward")


class TensorCores(TorchDispatchMode):
    """Multiplies bfloat16 as a GPU does: it sums in float32, and rounds the result once."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.overloadpacket.__name__ not in _PRODUCTS or args[0].dtype != torch.bfloat16:
            return function(*args, **(kwargs or {}))
        result = function.overloadpacket.default(*tree_map_only(Tensor, Tensor.float, args))
        return kwargs["out"].copy_(result) if kwargs else tree_map_only(Tensor, Tensor.bfloat16, result)


class LiveBytes(TorchDispatchMode):
    """Counts the tensors made inside it for as long as they live."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self.peak = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        for tensor in (leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)):
            self.sizes[tensor.untyped_storage()] = tensor.untyped_storage().nbytes()
        self.peak = max(self.peak, sum(self.sizes.values()))
        return result


@contextmanager
def as_for_the_paper(imitate: bool) -> Iterator[None]:
    """The methods that a GPU chooses for the paper's model: planes for the coupling, and direct 3 x 3 convolutions."""
    with (
        patch.object(costs, "best_side", lambda job, *_: 32 if job.kernel_size > 3 else 0),
        patch.object(akorn, "_cpu_autocast_pays", lambda: True),
        patch.object(F, "group_norm", lambda x, *rest: torch.group_norm(x.float(), *rest)),  # as CUDA's autocast does
        TensorCores() if imitate else nullcontext(),
    ):
        yield


def learning(options: argparse.Namespace) -> None:
    print("| seed | precision | held-out accuracy | loss |\n|---|---|---|---|")
    for seed in options.seeds:
        for precision in ("32-true", "bf16-mixed"):
            seed_everything(seed)
            method = AKOrNClassifier(
                AKOrN(options.channels), learning_rate=1e-3, schedule="cosine", augmentation=Augmentation(flip=True)
            )
            quiet = dict.fromkeys(
                ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
            )
            trainer = Trainer(devices=1, precision=precision, max_epochs=options.epochs, gradient_clip_val=1, **quiet)
            with as_for_the_paper(imitate=precision != "32-true" and not torch.cuda.is_available()):
                trainer.fit(method, CIFAR10(options.data, batch_size=64, train_images=options.images))
            accuracy, loss = (trainer.callback_metrics[f"val/{name}"] for name in ("accuracy", "loss"))
            print(f"| {seed} | {precision} | {100 * accuracy:.1f} | {loss:.3f} |", flush=True)


def _peak_of_two_steps(pretraining: bool, mixed: bool, batch: int) -> int:
    with (
        as_for_the_paper(imitate=True),
        patch.object(planes, "in_blocks", lambda x: False),
        patch.object(
            kuramoto, "Turn", SimpleNamespace(apply=lambda x, y, w: Step.apply(x, y, w.repeat_interleave(2), 2))
        ),
        patch.object(readout, "_WORTH_FUSING", 2**62),
        patch.object(memory, "_SMALLEST", 2**62),
        LiveBytes() as live,
    ):
        method = XPhiNetPretrain() if pretraining else AKOrNClassifier()
        optimizer, images = method.configure_optimizers(), torch.rand(batch, 3, 32, 32)
        for _ in range(2):
            with torch.autocast("cpu", torch.bfloat16, mixed):
                loss = method.losses(images)["loss"] if pretraining else F.log_softmax(method(images), 1)
            optimizer.zero_grad()
            loss.mean().backward()
            optimizer.step()
    return live.peak


def peak_memory() -> None:
    """Counts tensors at two batch sizes on the CPU, laid out as on a GPU, and extends the line through them."""
    print("| stage | precision | GB at batch 32 | at 64 | at 512, extrapolated |\n|---|---|---|---|---|")
    for stage in ("fine-tuning", "pretraining"):
        for precision in ("32-true", "bf16-mixed"):
            small, large = (
                _peak_of_two_steps(stage == "pretraining", precision != "32-true", n) / 1e9 for n in (32, 64)
            )
            print(
                f"| {stage} | {precision} | {small:.2f} | {large:.2f} | {large + 14 * (large - small):.1f} |",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["learning", "memory"])
    parser.add_argument("--data", default="data")
    parser.add_argument("--channels", type=int, default=16)
    parser.add_argument("--images", type=int, default=24_000)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    options = parser.parse_args()
    logging.disable(logging.INFO)
    learning(options) if options.what == "learning" else peak_memory()


if __name__ == "__main__":
    main()
