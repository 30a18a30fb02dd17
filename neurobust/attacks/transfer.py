"""Attacks the model with images that were made on another one."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor, nn

from neurobust.attacks.base import Access, Attack
from neurobust.attacks.pgd import PGD
from neurobust.attacks.race import best_gradient
from neurobust.errors import InputError
from neurobust.inspection.context import Context, lent
from neurobust.inspection.repairs import Repair
from neurobust.inspection.target import Target
from neurobust.runtime.seeds import seeded
from neurobust.storage import checkpoints
from neurobust.threats import Norm, Threat


@dataclass(frozen=True)
class Transfer(Attack):
    """PGD on another model, with the best gradient that a race of repairs finds for that model.

    Args:
        source: That model, or the path of its checkpoint.
        pgd: The attack on it. The model under test chooses among restarts and targets.
    """

    access: ClassVar[Access] = "transfer"
    norms = (Norm,)
    takes_targets = True
    source: str | Path | nn.Module
    pgd: PGD = field(default_factory=PGD)

    def __post_init__(self) -> None:
        if not isinstance(self.source, nn.Module):
            checkpoints.read(self.source)  # fails now, not after the attacks before this one

    def prepare(self, context: Context) -> Attack:
        source = self.source if isinstance(self.source, nn.Module) else checkpoints.load(self.source)
        sample = context.take(torch.arange(len(context.labels))[context.focus][:16])
        with (
            lent(source, sample[0], context.target.batch_size, _true_classes(sample[1])) as guide,
            seeded(context.work.seed, sample[0].device),
        ):
            if guide.num_classes != (classes := context.target.num_classes):
                raise InputError(f"The source has {guide.num_classes} classes, and the model {classes}.")
            return _Prepared(source, self.pgd, best_gradient(guide, *sample, context.threat))

    def perturb(self, target: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        assert isinstance(self.source, nn.Module)
        with lent(self.source, images, target.batch_size, _true_classes(labels)) as source:
            return self.pgd.search(self._guide(source), target, images, labels, threat)

    def _guide(self, source: Target) -> Target:
        return source


@dataclass(frozen=True)
class _Prepared(Transfer):
    repair: Repair = field(default_factory=Repair)

    def _guide(self, source: Target) -> Target:
        return self.repair.applied(source)


def _true_classes(labels: Tensor) -> Tensor | None:
    """They show which of a model's outputs is its logits. A targeted attack does not know them."""
    return None if (labels < 0).any() else labels.cpu()
