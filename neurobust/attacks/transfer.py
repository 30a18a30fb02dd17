"""Attacks the model with images that were made on another one."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

from torch import Tensor, nn

from neurobust.attacks.base import Access, Attack
from neurobust.attacks.pgd import PGD
from neurobust.errors import InputError
from neurobust.inspection.context import Context
from neurobust.inspection.frozen import frozen_eval
from neurobust.inspection.target import Target
from neurobust.storage import checkpoints
from neurobust.threats import Norm, Threat


@dataclass(frozen=True)
class Transfer(Attack):
    """PGD on another model.

    Args:
        source: That model, or the path of its checkpoint.
        pgd: The attack on it. The model under test chooses among restarts and targets.
    """

    access: ClassVar[Access] = "transfer"
    norms = (Norm,)
    source: str | Path | nn.Module
    pgd: PGD = field(default_factory=PGD)

    def __post_init__(self) -> None:
        if not isinstance(self.source, nn.Module):
            checkpoints.read(self.source)  # fails now, not after the attacks before this one

    def prepare(self, context: Context) -> Attack:
        return self if isinstance(self.source, nn.Module) else replace(self, source=checkpoints.load(self.source))

    def perturb(self, target: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        assert isinstance(self.source, nn.Module)
        with frozen_eval(self.source, images.device) as source:
            guide = Target.of(source, images, target.batch_size)
            if guide.num_classes != target.num_classes:
                raise InputError(f"The source has {guide.num_classes} classes, and the model {target.num_classes}.")
            return self.pgd.search(guide, target, images, labels, threat)
