"""Digests that tell one evaluation from another."""

import dataclasses
import hashlib
import json
from typing import Any

import torch
from torch import Tensor, nn

from neurobust.attacks import Attack, Transfer
from neurobust.attacks.losses import untargeted
from neurobust.inspection.context import Context
from neurobust.runtime.seeds import seeded
from neurobust.runtime.settings import describe
from neurobust.storage import checkpoints


def digest(*parts: Any) -> str:
    """Covers tensors, modules with their weights, and dataclasses such as attacks, at any depth."""
    total = hashlib.sha256()

    def add(part: Any) -> None:
        if isinstance(part, Tensor):
            total.update(f"{part.dtype}{part.shape}".encode())
            total.update(part.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        elif isinstance(part, nn.Module):
            add([repr(part), describe(part), part.state_dict()])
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


def behaviour(context: Context) -> tuple[Tensor, Tensor]:
    """Logits and gradient lengths at fixed draws. They show changes to a model that its weights and settings do not."""
    images, labels = context.take(torch.arange(min(len(context.labels), 8)))
    with seeded(0, context.work.device):
        logits, gradient = context.target.gradient(context.threat.random_start(images), untargeted(labels))
    return logits, gradient.flatten(1).norm(dim=1).bfloat16()  # a GPU's backward pass may differ in the last bits
