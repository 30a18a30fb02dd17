"""Transfer from a surrogate that is distilled from the model's own outputs."""

from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from neurobust.attacks.ascent import ascend
from neurobust.attacks.base import Access, Attack
from neurobust.attacks.losses import rivals, targeted
from neurobust.attacks.pgd import PGD
from neurobust.attacks.student import Student
from neurobust.attacks.transfer import Transfer
from neurobust.data.augmentation import Augmentation
from neurobust.data.images import as_float
from neurobust.errors import InputError
from neurobust.inspection.context import Context
from neurobust.inspection.frozen import frozen_eval
from neurobust.inspection.target import Target
from neurobust.runtime.seeds import derive_seed, seeded
from neurobust.runtime.settings import at_least
from neurobust.threats import Norm, Threat, per_image

_JOB_SIZE = 2048
_REACH = 2.5  # queries stray this many budgets, so that their effect stands out from a random model's noise
_MAX_PIXELS = 2**30  # of all queries together, which are kept in half precision
_VARIED = Augmentation(min_crop_area=0.5, flip=True, jitter_probability=0.5)


@dataclass(frozen=True)
class Distilled(Attack):
    """Teaches a small CNN the model's mean output, which can be smooth where its gradient is noise, and attacks that.

    The first round asks the model about ordinary images: the unlabelled pool, or else varied copies of the images
    under test. Each later round asks about the surrogate's own adversarial images, where being right matters.

    Args:
        queries: Images that the model is asked about, over all rounds.
        rounds: Rounds of asking and learning.
        epochs: Passes over all queries in the last round of learning.
        width: Channels of the surrogate's first layer.
        local_share: Share of the later queries that lie around the images under test, not around ordinary ones.
        pgd: The attack on the finished surrogate.
    """

    access: ClassVar[Access] = "transfer"
    norms = (Norm,)
    queries: int = 60_000
    rounds: int = 4
    epochs: float = 4.0
    width: int = 24
    local_share: float = 0.3
    pgd: PGD = field(default_factory=lambda: PGD(steps=30, draws=8, targets=4, momentum=0.7))

    def __post_init__(self) -> None:
        at_least(1, queries=self.queries, rounds=self.rounds, epochs=self.epochs, width=self.width)
        if not 0 <= self.local_share <= 1:
            raise InputError(f"local_share must be from 0 to 1, not {self.local_share}.")

    def prepare(self, context: Context) -> Attack:
        work, shape = context.work, context.images.shape[1:]
        with seeded(derive_seed(work.seed, "student"), work.device):
            student = Student(shape, context.target.num_classes, self.width).to(work.device).eval()
        each = max(min(self.queries, _MAX_PIXELS // shape.numel()) // self.rounds, 2)
        sizes = [min(_JOB_SIZE, each - start) for start in range(0, each, _JOB_SIZE)]
        images = torch.empty(each * self.rounds, *shape, dtype=torch.float16)
        answers = torch.empty(len(images), context.target.num_classes)
        for number in range(self.rounds):
            name, end = f"surrogate, round {number + 1} of {self.rounds}", (number + 1) * each
            asked = work.map(f"{name}: asking", partial(self._ask, context, student if number else None), sizes)
            images[end - each : end], answers[end - each : end] = map(torch.cat, zip(*asked, strict=True))
            scaled = answers[:end] / answers[:each].std().clamp_min(1e-30)
            # Earlier students only have to suggest queries.
            examples = self.epochs * end if number == self.rounds - 1 else min(end, 2 * each)
            learn = partial(student.learn, images[:end], scaled, round(examples))
            student.load_state_dict(work.once(f"{name}: learning", learn))
        return Transfer(student, self.pgd)

    def _ask(self, context: Context, student: Student | None, count: int) -> tuple[Tensor, Tensor]:
        """New queries, and the model's centred logits for them."""
        target, device = context.target, context.work.device
        local = 0 if student is None else round(self.local_share * count)
        parts = [_sample(context.images[context.focus], local).to(device)]
        if context.pool is None:
            parts.append(_varied(context.images, count - local, device))
        else:
            parts.append(_sample(context.pool, count - local).to(device))
        images = torch.cat(parts)
        if student is not None:
            with frozen_eval(student, device):
                guide = Target.of(student, images, target.batch_size)
                images = torch.cat([_stray(guide, part, context.threat) for part in images.split(target.batch_size)])
        images = images.half()
        logits = target.logits(images.float())[0].nan_to_num(0, 0, 0)
        return images.cpu(), (logits - logits.mean(1, keepdim=True)).cpu()


def _sample(images: Tensor, count: int) -> Tensor:
    return as_float(images[torch.randint(len(images), (count,))])


def _varied(images: Tensor, count: int, device: torch.device) -> Tensor:
    """Augmented copies of the images, each blended with a little of another."""
    if not count:
        return images[:0].to(device)
    first, second = (_VARIED(_sample(images, count).to(device)) for _ in range(2))
    return first.lerp(second, per_image(torch.rand(count, device=device) ** 2 / 2))


def _stray(guide: Target, images: Tensor, threat: Threat) -> Tensor:
    """A quick attack on the surrogate, toward a random one of the likelier other classes, past the budget."""
    logits = guide.logits(images)[0]
    labels = logits.argmax(1)
    others = rivals(logits, labels)
    ranks = (torch.rand(len(images), 1, device=images.device) ** 3 * min(others.shape[1], 9)).long()
    wider, loss = threat.scaled(_REACH), targeted(labels, others.gather(1, ranks)[:, 0])
    return ascend(guide, images, labels, wider, loss, wider.random_start(images), [1.0, 0.5])[0]
