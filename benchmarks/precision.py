"""What mixed precision does to AKOrN's learning and to its memory. A CPU without bfloat16 imitates a GPU.

python benchmarks/precision.py learning --data DIR
python benchmarks/precision.py learning --data DIR --preset opl/finetune-v2
python benchmarks/precision.py memory
"""

import argparse
import logging
import pkgutil
import time
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
import yaml
from lightning.pytorch import Trainer, seed_everything
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from neurobust.callbacks import KNNProbe
from neurobust.configs import presets
from neurobust.data import CIFAR10
from neurobust.data.augmentation import Augmentation
from neurobust.runtime.products import cpu_multiplies
from neurobust.training.method import Method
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
def as_on_a_gpu() -> Iterator[None]:
    """Its arithmetic, and its methods for the paper's model: planes for the coupling, and direct 3 x 3 convolutions."""
    with (
        patch.object(costs, "best_side", lambda job, *_: 32 if job.kernel_size > 3 else 0),
        patch.object(akorn, "_cpu_autocast_pays", lambda: True),
        patch.object(kuramoto, "_normalised", lambda norm, drive, _: norm(drive.float()).to(drive.dtype)),
        TensorCores(),
    ):
        yield


def _method(options: argparse.Namespace) -> Method:
    if options.preset is None:
        views = Augmentation(flip=True)
        return AKOrNClassifier(AKOrN(options.channels), learning_rate=1e-3, schedule="cosine", augmentation=views)
    model = yaml.safe_load(presets()[options.preset].read_bytes())["model"]
    settings = model["init_args"]
    settings["network"] = AKOrN(**settings["network"]["init_args"] | {"channels": options.channels})
    settings["augmentation"] = Augmentation(**settings["augmentation"])
    return pkgutil.resolve_name(model["class_path"])(**settings)


def _arithmetic(mixed: bool, wide: bool) -> AbstractContextManager[Any]:
    gpu = torch.cuda.is_available()
    if mixed and not (gpu or cpu_multiplies(torch.bfloat16)):
        return as_on_a_gpu()
    if mixed and wide:
        return patch.object(costs, "best_side", lambda job, *_: 0 if gpu and job.kernel_size == 3 else 32)
    return nullcontext()


def learning(options: argparse.Namespace) -> None:
    """The accuracy of pretraining is that of the kNN probe."""
    print("| seed | precision | held-out accuracy | loss | CPU seconds |\n|---|---|---|---|---|")
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    for seed in options.seeds:
        for precision in ("32-true", "bf16-mixed"):
            seed_everything(seed)
            method, data = _method(options), CIFAR10(options.data, batch_size=64, train_images=options.images)
            trainer = Trainer(
                devices=1,
                precision=precision,
                max_epochs=options.epochs,
                gradient_clip_val=1,
                callbacks=[] if method.gives_logits else [KNNProbe(2000)],
                num_sanity_val_steps=0,
                **quiet,
            )
            start = time.process_time()
            with _arithmetic(precision != "32-true", options.wide):
                trainer.fit(method, data)
            figures, seconds = trainer.callback_metrics, time.process_time() - start
            accuracy = figures["val/accuracy" if method.gives_logits else "val/knn_accuracy"]
            print(
                f"| {seed} | {precision} | {100 * accuracy:.1f} | {figures['val/loss']:.3f} | {seconds:.0f} |",
                flush=True,
            )


def _peak_of_two_steps(pretraining: bool, mixed: bool, batch: int) -> int:
    with (
        as_on_a_gpu(),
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
    parser.add_argument("--preset", choices=["opl/finetune-v2", "opl/pretrain-v2"], help="else labels, with Adam")
    parser.add_argument("--wide", action="store_true", help="in bfloat16, use the methods of the paper's wide model")
    parser.add_argument("--channels", type=int, default=16)
    parser.add_argument("--images", type=int, default=24_000)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    options = parser.parse_args()
    logging.disable(logging.INFO)
    learning(options) if options.what == "learning" else peak_memory()


if __name__ == "__main__":
    main()
