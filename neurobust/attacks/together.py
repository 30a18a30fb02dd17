"""Attacks a whole batch at once, for a model whose answers depend on it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from neurobust.attacks import losses
from neurobust.attacks.ascent import anneal, falling_steps
from neurobust.attacks.base import Attack
from neurobust.inspection.repairs import Repair
from neurobust.inspection.target import Target
from neurobust.threats import Norm, Threat


@dataclass(frozen=True)
class Together(Attack):
    """Raises a smooth count of the batch's errors, so that images already broken work against the others.

    Args:
        repair: Gives the gradient.
        steps: Steps of the run.
        width: Of the sigmoid that counts an error, as a share of the clean margins.
    """

    norms = (Norm,)
    takes_targets = True
    repair: Repair
    steps: int
    width: float

    def perturb(self, target: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        target = replace(target, company=None)
        guide, x = self.repair.guide(target, images, threat), threat.random_start(images)
        width = self.width * losses.margin(target.logits(images)[0], labels).abs().mean()
        best, most, velocity = images, images.new_zeros(()), torch.zeros_like(images)
        for step, size in enumerate(falling_steps(self.steps, 1.0)):
            anneal(guide, step, self.steps)
            logits, gradient = guide.gradient(
                point := threat.rounded(x, images), lambda z, index: (losses.margin(z, labels[index]) / width).sigmoid()
            )
            errors = losses.fooled(logits, labels).sum()
            best, most = torch.where(errors >= most, point, best), most.maximum(errors)
            velocity = velocity.lerp(threat.step(gradient.nan_to_num(0)), 0.4)
            x = threat.project(x + size * threat.step(velocity), images)
        return best
