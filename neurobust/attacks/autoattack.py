"""AutoAttack, under this evaluator's rules."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from neurobust.attacks.base import Attack, Claimed
from neurobust.attacks.mean_softmax import MeanSoftmax
from neurobust.attacks.square import Square
from neurobust.inspection.target import Target
from neurobust.runtime.settings import at_least, one_of
from neurobust.threats import L1, L2, Linf, Threat


@dataclass(frozen=True)
class AutoAttack(Attack):
    """AutoAttack (Croce and Hein), through pyautoattack. Its own figure is reported beside the re-scored one.

    Below 3 classes it runs without the DLR loss, and below 4 without the targeted one; neither exists there.

    Args:
        version: standard is APGD-CE, APGD-T, FAB-T and Square; rand is APGD-CE and APGD-DLR with EoT.
        draws: EoT draws on a random model: rand averages their gradients, and standard sees their mean softmax.
    """

    norms = (Linf, L2, L1)
    version: Literal["standard", "rand"] = "standard"
    draws: int = 20

    def __post_init__(self) -> None:
        one_of(("standard", "rand"), version=self.version)
        at_least(1, draws=self.draws)

    def perturb(self, target: Target, images: Tensor, labels: Tensor, threat: Threat) -> Claimed:
        import pyautoattack

        rand, classes = self.version == "rand", target.num_classes
        attack = pyautoattack.AutoAttack(
            MeanSoftmax(target, 1 if rand else self.draws, images.device),
            norm=threat.norm.name.capitalize(),
            eps=threat.eps,
            version=self.version,
            device=images.device,
            seed=int(torch.randint(2**31, ())),
        )
        attack.apgd.eot_iter = target.draws(self.draws) if rand else 1
        attack.apgd_targeted.n_target_classes = attack.fab.n_target_classes = min(9, classes - 1)
        fewest_classes = {"apgd-dlr": 3, "apgd-t": 4}
        attack.attacks_to_run = [name for name in attack.attacks_to_run if classes >= fewest_classes.get(name, 2)]
        oblong = (
            isinstance(threat.norm, L2) and images.shape[2] != images.shape[3] and "square" in attack.attacks_to_run
        )
        if oblong:  # its Square fails on these, so ours takes its turn
            attack.square.perturb = lambda x, y: threat.project(
                Square(draws=self.draws).perturb(target, x, y, threat), x
            )
        found, predicted = attack.run_standard_evaluation(images, labels, batch_size=len(images))
        return Claimed(found, predicted == labels)
