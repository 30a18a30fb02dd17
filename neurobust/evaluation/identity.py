"""Digests that tell one evaluation from another."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from enum import Enum
from importlib.metadata import version
from numbers import Number
from typing import Any

import torch
from torch import Tensor, nn

from neurobust.attacks import Attack, Transfer
from neurobust.attacks.losses import untargeted
from neurobust.data.store import ImageStore, pieces
from neurobust.inspection.context import Context
from neurobust.runtime.seeds import seeded
from neurobust.runtime.settings import describe
from neurobust.storage import checkpoints

_FILE_NAME = re.compile(r"\.[a-z]\w*$")


def digest(*parts: Any) -> str:
    """Covers tensors, modules with their weights and plain attributes, and dataclasses such as attacks."""
    total = hashlib.sha256()

    def add(part: Any) -> None:
        if isinstance(part, Tensor):
            total.update(f"{part.dtype}{part.shape}".encode())
            values = part.dequantize() if part.is_quantized else part.to_dense()
            total.update(values.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        elif isinstance(part, ImageStore):  # as the same images in a tensor
            total.update(f"{part.dtype}{part.shape}".encode())
            for piece in pieces(part):
                total.update(piece.numpy().data)
        elif isinstance(part, nn.Module):
            add([repr(part), describe(part), attributes(part), part.state_dict()])
        elif isinstance(part, dict | list | tuple):
            total.update(f"[{len(part)}".encode())
            for item in part.items() if isinstance(part, dict) else part:
                add(item)
        elif isinstance(part, Transfer) and not isinstance(part.source, nn.Module):
            add([checkpoints.load(part.source), part.pgd])
        elif isinstance(part, Attack) or dataclasses.is_dataclass(part):
            add([type(part).__qualname__, vars(part)])
        else:
            total.update(json.dumps(describe(part)).encode())

    add(parts)
    return total.hexdigest()[:20]


def of_jobs(context: Context, *settings: Any) -> str:
    """Covers all that the result of a job depends on, given the settings that decide which jobs run."""
    target, work = context.target, context.work
    inputs = (target.model, behaviour(context), context.images, context.labels, context.targets, context.pool)
    machine = (target.habits.batch_dependent and target.batch_size, work.ranks, work.device.type)
    return digest(inputs, context.threat, work.seed, settings, machine, version("neurobust"), str(torch.__version__))


def attributes(model: nn.Module) -> list[str]:
    """The public numbers, flags and words that a model and its parts hold, also inside a list or a config object.

    Seeds and file names are left out, since they differ between two runs of one experiment.
    """

    def plain(name: str, value: Any, depth: int) -> Iterator[str]:
        if "seed" in name.lower() or (isinstance(value, str) and _FILE_NAME.search(value)):
            return
        if isinstance(value, Number | str | Enum):
            yield f"{name}={value}"
        elif depth:
            held = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
            for key, item in enumerate(value) if isinstance(value, list | tuple) else held.items():
                if not str(key).startswith("_") and not (isinstance(value, nn.Module) and key == "training"):
                    yield from plain(f"{name}.{key}", item, depth - 1)

    return [text for number, part in enumerate(model.modules()) for text in plain(str(number), part, 2)]


def behaviour(context: Context) -> tuple[Tensor, Tensor]:
    """Logits and gradient lengths at fixed draws. They show changes to a model that its weights and settings do not."""
    images, labels = context.take(torch.arange(min(len(context.labels), 8)))
    with seeded(0, context.work.device):
        logits, gradient = context.target.gradient(context.threat.random_start(images), untargeted(labels))
    return logits, gradient.flatten(1).norm(dim=1).bfloat16()  # a GPU's backward pass may differ in the last bits
