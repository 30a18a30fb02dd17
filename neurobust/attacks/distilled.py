"""Transfer from a surrogate that is distilled from the model's own outputs."""

from dataclasses import dataclass, field
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from neurobust.attacks.ascent import ascend
from neurobust.attacks.base import Access, Attack
from neurobust.attacks.losses import margin, rivals, targeted
from neurobust.attacks.pgd import PGD
from neurobust.attacks.student import Student
from neurobust.data.augmentation import Augmentation
from neurobust.data.images import as_float
from neurobust.errors import InputError
from neurobust.inspection.context import Context, lent
from neurobust.inspection.last_map import with_last_map
from neurobust.inspection.target import Target
from neurobust.runtime.seeds import derive_seed, seeded
from neurobust.runtime.settings import at_least
from neurobust.threats import Norm, Threat, per_image

_JOB_SIZE = 2048
_REACH = 2.5  # queries stray this many budgets, so that their effect stands out from a random model's noise
_MAX_PIXELS = 2**30  # of all queries together, which are kept in half precision
_MAX_MAP = 2**15  # values of one image's last feature map
_VARIED = Augmentation(min_crop_area=0.5, flip=True, jitter_probability=0.5)


@dataclass(frozen=True)
class Distilled(Attack):
    """Teaches a small CNN the model's mean output, which can be smooth where its gradient is noise, and attacks that.

    The first round asks the model about ordinary images: the unlabelled pool, or else varied copies of the images
    under test. Each later round asks about the surrogate's own adversarial images, where being right matters.
    If the logits are the mean of a feature map, the surrogate also learns the class scores at each of its positions.
    Within one evaluation, a later `Distilled` of the same width goes on from the queries and weights of an earlier one.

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
    takes_targets = True
    queries: int = 60_000
    rounds: int = 4
    epochs: float = 4.0
    width: int = 32
    local_share: float = 0.3
    pgd: PGD = field(default_factory=lambda: PGD(steps=30, draws=8, targets=4, momentum=0.7))

    def __post_init__(self) -> None:
        at_least(1, queries=self.queries, rounds=self.rounds, epochs=self.epochs, width=self.width)
        if not 0 <= self.local_share <= 1:
            raise InputError(f"local_share must be from 0 to 1, not {self.local_share}.")

    def prepare(self, context: Context) -> Attack:
        work, shape = context.work, context.images.shape[1:]
        if (lessons := context.kept.get((Distilled, self.width))) is None:
            with seeded(derive_seed(work.seed, "student"), work.device):
                student = Student(shape, context.target.num_classes, self.width).to(work.device).eval()
            lessons = context.kept[Distilled, self.width] = _Lessons(student)
        each = (min(self.queries, _MAX_PIXELS // shape.numel()) - len(lessons)) // self.rounds
        for number in range(self.rounds if each > 1 or not len(lessons) else 0):
            sizes = [min(_JOB_SIZE, max(each, 2) - start) for start in range(0, max(each, 2), _JOB_SIZE)]
            name = f"surrogate, {len(lessons) + sum(sizes):,} queries"
            lessons.add(work.map(f"{name}: asking", partial(self._ask, context, lessons), sizes))
            # Earlier students only have to suggest queries.
            examples = self.epochs * len(lessons) if number == self.rounds - 1 else min(len(lessons), 2 * each)
            lessons.student.load_state_dict(work.once(f"{name}: learning", partial(lessons.teach, round(examples))))
        return _OnStudent(lessons, self.pgd)

    def _ask(self, context: Context, lessons: "_Lessons", count: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """New queries, the model's centred logits for them, and its last feature map if it has one."""
        target, device = context.target, context.work.device
        local = round(self.local_share * count) if len(lessons) else 0
        focus = torch.arange(len(context.labels))[context.focus]
        parts = [context.images[focus[torch.randint(len(focus), (local,))]].to(device)]
        if context.pool is None:
            parts.append(_varied(context.images, count - local, device))
        else:
            parts.append(_sample(context.pool, count - local).to(device))
        images = torch.cat(parts)
        if len(lessons):
            with lent(lessons.student, images, target.batch_size) as guide:
                images = torch.cat([_stray(guide, part, context.threat) for part in images.split(target.batch_size)])
        images = images.half()
        seen = target.in_chunks(
            lambda index: with_last_map(target, images[index].float(), lessons.student.sides), images, 1
        )
        logits = torch.cat([each for each, _ in seen]).nan_to_num(0, 0, 0)
        maps = [each.half().cpu() for _, each in seen if each is not None and each[0].numel() <= _MAX_MAP]
        usable = len(maps) == len(seen) and len({each.shape[1] for each in maps}) == 1 and target.num_classes <= 100
        return images.cpu(), (logits - logits.mean(1, keepdim=True)).cpu(), torch.cat(maps) if usable else None


class _Lessons:
    """A student, and all that the model has answered so far, in units of the spread of its first logits."""

    def __init__(self, student: Student) -> None:
        self.student, self.scale = student, 1.0
        self._parts: list[tuple[Tensor, Tensor, Tensor | None]] = []
        self._reading: Tensor | None = None

    def __len__(self) -> int:
        return sum(len(images) for images, _, _ in self._parts)

    def add(self, answers: list[tuple[Tensor, Tensor, Tensor | None]]) -> None:
        """If the logits are linear in the mean of the last map, the same weights give class scores at each position."""
        if not self._parts:
            _, logits, maps = answers[0]
            self.scale = float(logits.std().clamp_min(1e-30))
            if maps is not None and len(maps) > 4 * maps.shape[1] and maps.isfinite().all():
                means = _with_ones(maps).mean((2, 3)).double()
                reading = torch.linalg.lstsq(means, logits.double(), rcond=1e-4, driver="gelsd").solution
                self._reading = reading.float() if (means @ reading - logits).var() < 0.1 * logits.var() else None
        for images, logits, maps in answers:
            scores = None
            if self._reading is not None and maps is not None:
                scores = torch.einsum("nchw,ck->nkhw", _with_ones(maps), self._reading / self.scale).nan_to_num(0, 0, 0)
            self._parts.append((images, logits / self.scale, scores))

    def teach(self, examples: int) -> dict[str, Tensor]:
        images, logits, maps = zip(*self._parts, strict=True)
        self._parts = [
            (torch.cat(images), torch.cat(logits), None if any(each is None for each in maps) else torch.cat(maps))
        ]
        return self.student.learn(*self._parts[0], examples)


def _with_ones(maps: Tensor) -> Tensor:
    return torch.cat([maps.float(), torch.ones_like(maps[:, :1], dtype=torch.float32)], 1)


@dataclass(frozen=True)
class _OnStudent(Attack):
    """PGD on the student. A random model's noise would blur the choice among runs, so the student has a say in it."""

    lessons: _Lessons
    pgd: PGD

    def perturb(self, target: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        pgd = self.pgd
        with lent(self.lessons.student, images, target.batch_size) as guide:
            if not (target.random and pgd.targets):
                return pgd.search(guide, target, images, labels, threat)
            clean = target.logits(images, pgd.draws).mean(0)
            offset, runs = clean - self.lessons.scale * guide.logits(images)[0], []
            for aims in rivals(clean, labels).T[: pgd.targets].repeat(pgd.restarts, 1):
                loss, start = targeted(labels, aims), threat.random_start(images)
                found = ascend(guide, images, labels, threat, loss, start, pgd.step_sizes, 1, pgd.momentum)[0]
                expected = self.lessons.scale * guide.logits(found)[0] + offset
                runs.append((found, margin(expected + target.logits(found, max(pgd.draws // 4, 1)).mean(0), labels)))
        found, margins = map(torch.stack, zip(*runs, strict=True))
        return found[margins.argmax(0), torch.arange(len(images), device=images.device)]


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
