"""Adversarial examples that are made on the classifier alone, and what each defence makes of them."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from neurobust.attacks import PGD, Attack, CarliniWagner, Target, Threat, losses
from neurobust.inspection.context import Context
from neurobust.runtime.devices import exact_float32
from pcdefense.base import Purifier

NO_DEFENCE = "no defence"
NO_AIM = -1
_BY_DEFENCE = ("defended", "toward", "likeness")


class WholePGD(PGD):
    """Takes all its steps. The evaluator's stops just past the boundary, where almost any change restores an image."""

    def perturb(self, target: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        return self.search(replace(target), target, images, labels, threat)


@dataclass(frozen=True)
class Verdicts:
    """What is made of some images, one entry for each.

    Attributes:
        attacked: The classifier's class.
        own: The purifier's own class, if it has one.
        defended: The classifier's class behind each defence. A random classifier gets a new draw for each.
        toward: For each defence, the cosine between its change and the way back to the clean image.
        likeness: For each defence, the cosine between its output and the clean image.
    """

    attacked: Tensor
    own: Tensor | None
    defended: dict[str, Tensor]
    toward: dict[str, Tensor]
    likeness: dict[str, Tensor]


@dataclass(frozen=True)
class Examples:
    """The attempts of one attack on one group of images.

    Attributes:
        origins: The clean image of each, as its index.
        aims: The class that each was aimed at, or `NO_AIM`.
        cost: The attack's seconds, and its `forward` and `backward` passes.
    """

    attack: str
    group: str
    origins: Tensor
    labels: Tensor
    aims: Tensor
    images: Tensor
    was_right: Tensor
    verdicts: Verdicts
    cost: Counter[str]

    @property
    def fooled(self) -> Tensor:
        return self.verdicts.attacked != self.labels

    @property
    def turned(self) -> Tensor:
        """Where the attack made an error out of a right answer, and so there is something to restore."""
        return self.fooled & self.was_right

    def right_behind(self, defence: str) -> Tensor:
        return self.verdicts.defended[defence] == self.labels


class Bench:
    """A classifier, the purifier under study and its baselines, with the images.

    Attributes:
        context: Its target is the classifier alone.
        name: That of the purifier.
        defences: By name: none, the purifier, then the baselines.
    """

    def __init__(self, whole: Context, classifier: nn.Module, purifier: Purifier, others: Mapping[str, Purifier]):
        everything = torch.arange(len(whole.labels))
        alone = Target.of(classifier, whole.take(everything[:16])[0], whole.target.batch_size)
        self.context = replace(whole, target=replace(alone, passes=whole.target.passes))
        self.purifier, self.name = purifier, type(purifier).__name__
        self.defences: dict[str, Callable[[Tensor], Tensor]] = {NO_DEFENCE: torch.clone}
        self.defences |= {name: each.purify for name, each in {self.name: purifier, **others}.items()}
        self.clean = self._judge("clean images", whole.images, everything)

    def attack(self, name: str, group: str, attack: Attack, chosen: Tensor) -> Examples:
        """One example for each chosen image, aimed at no class, within the context's budget."""
        context, aims = self.context, torch.full_like(chosen, NO_AIM)
        return self._examples(name, group, chosen, aims, lambda rows: attack.candidates(context, chosen[rows])[0])

    def aim(self, name: str, group: str, attack: CarliniWagner, chosen: Tensor, targets: int) -> Examples:
        """One example toward each of `targets` random wrong classes of each chosen image, however far that is."""
        context, classes = self.context, self.context.target.num_classes
        offsets = context.work.once("targets", lambda: 1 + torch.rand(len(chosen), classes - 1).argsort(1)[:, :targets])
        origins = chosen.repeat_interleave(offsets.shape[1])
        aims = (context.labels[origins] + offsets.flatten()) % classes

        def make(rows: Tensor) -> Tensor:
            images, _ = context.take(origins[rows])
            found, distance = attack.nearest(context.target, images, aims[rows].to(images.device), aimed=True)
            # An error that falls short of the margin is easier to restore, so it is no example of a confident one.
            return found.where(distance.isfinite().view(-1, 1, 1, 1), images) if attack.confidence else found

        return self._examples(name, group, origins, aims, make)

    def _examples(
        self, name: str, group: str, origins: Tensor, aims: Tensor, make: Callable[[Tensor], Tensor]
    ) -> Examples:
        work, labels, title = self.context.work, self.context.labels[origins], f"{name}, {group}"
        was_right, before = self.clean.attacked[origins] == labels, work.spent.copy()
        batches = self.context.batches(torch.arange(len(origins)))
        images = torch.cat(work.map(title, lambda rows: make(rows).cpu(), batches))
        cost, verdicts = work.spent - before, self._judge(title, images, origins)
        return Examples(name, group, origins, labels, aims, images, was_right, verdicts, cost)

    def _judge(self, title: str, images: Tensor, origins: Tensor) -> Verdicts:
        context = self.context

        def classes(batch: Tensor) -> Tensor:
            return losses.predictions(context.target.logits(batch)[0]).cpu()

        def cosines(first: Tensor, second: Tensor) -> Tensor:
            return F.cosine_similarity(first.flatten(1), second.flatten(1)).cpu()

        @torch.no_grad()
        @exact_float32()
        def judge(rows: Tensor) -> dict[tuple[str, str], Tensor]:
            clean, batch = context.take(origins[rows])[0], images[rows].to(context.work.device)
            found = {("attacked", ""): classes(batch)}
            if self.purifier.classifies:
                found["own", ""] = losses.predictions(self.purifier(batch)).cpu()
            for name, defence in self.defences.items():
                output = defence(batch.clone())
                found["defended", name], found["likeness", name] = classes(output), cosines(output, clean)
                found["toward", name] = cosines(output - batch, clean - batch)
            return found

        parts = context.work.map(f"{title}: defences", judge, context.batches(torch.arange(len(images))))
        found = {key: torch.cat([part[key] for part in parts]) for key in parts[0]}
        by_defence = [{name: found[kind, name] for name in self.defences} for kind in _BY_DEFENCE]
        return Verdicts(found["attacked", ""], found.get(("own", "")), *by_defence)
