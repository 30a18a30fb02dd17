"""Keeps each image's worst candidate. One set of draws chooses it, and a fresh set scores it."""

import copy
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from neurobust.attacks import Attack
from neurobust.data.store import ImageStore
from neurobust.errors import InputError
from neurobust.evaluation import judging, statistics
from neurobust.evaluation.quantizing import in_8_bits
from neurobust.evaluation.scores import Scores
from neurobust.inspection.context import Context
from neurobust.report.record import AttackResult
from neurobust.runtime.clock import Stopped
from neurobust.runtime.settings import describe

_STANDARD_ERROR = (2 / judging.CHOOSING_DRAWS) ** 0.5 / 2  # of a difference between two smoothed error rates


@dataclass(frozen=True)
class Stage:
    """One attack of an evaluation, on the images with these indices or on all.

    Attributes:
        aims: For a targeted stage of the audit, which of each image's `rivals` it aims at.
        likely_better: It has compared its candidates with the worst so far, on more draws than choose here.
    """

    name: str
    attack: Attack
    indices: Tensor | None = None
    aims: Tensor | None = None
    likely_better: bool = False


@dataclass(frozen=True)
class Outcome:
    """What a stage did, by image and on the choosing draws. An image that it did not attack keeps its worst so far.

    Attributes:
        right: The share of right draws on the stage's own candidate.
        margins: Its mean margin.
        gains: The share of right draws that the stage took from the worst case, where that is beyond chance.
        scored: For a stage on all images, its candidates' classes on the scoring draws, and which are the clean image.
    """

    stage: Stage
    right: Tensor
    margins: Tensor
    gains: Tensor
    row: AttackResult
    scored: tuple[Tensor, Tensor] | None = None


class _Candidates(NamedTuple):
    """One for each image of `batch`, with its margins, whether it is the clean image, and its classes if scored."""

    batch: Tensor
    images: Tensor
    margins: Tensor
    clean: Tensor
    classes: Tensor | None


class WorstCase:
    """The state of an evaluation at one budget. It starts from the clean images.

    Args:
        attacked: Whether any attack will run. If none will, a random model needs no draws to choose by.

    Attributes:
        draws: Those of a random model that each image is scored on. It may be lowered at any time.
        images: The worst candidate so far, in an `ImageStore`.
        found_by: The name of the stage that gave it, or None while it is the clean image.
        margins: Its margins on the choosing draws, (images, draws).
        rivals: The likeliest wrong classes of each clean image.
        leads: The largest lead of each of those over the true class that any stage has reached.
    """

    def __init__(self, context: Context, draws: int, attacked: bool = True) -> None:
        self.context, self.draws = context, draws
        self._prepared: dict[str, tuple[Attack, Attack]] = {}
        batches = context.batches(torch.arange(len(context.labels)))
        judged = context.work.rows("clean", partial(judging.clean, context, attacked), batches)
        self.clean_margins, classes, self.rivals, self.clean_leads, self._rounding = judged
        if (bad := (classes < 0).any(1)).any():
            raise InputError(f"The model gives NaN logits on clean image {int(bad.nonzero()[0])}.")
        self._clean_scores = Scores(len(classes), context.target.draws(draws))
        self._clean_scores.set(torch.cat(batches), None if context.target.random else classes)
        self._clean_settled = judging.surely_broken(self.clean_margins) & attacked
        spread = self.clean_margins.std(1, correction=0)
        self._noise = spread.maximum(spread.median() / 2)
        self._start()

    def _start(self) -> None:
        count = len(self.context.labels)
        self.outcomes: list[Outcome] = []
        self.found_by: list[str | None] = [None] * count
        self.images: Any = ImageStore.over(self.context.images)
        self.margins, self.leads = self.clean_margins.clone(), self.clean_leads.clone()
        self._scores = Scores(count, self.context.target.draws(self.draws))
        self._is_clean = torch.ones(count, dtype=torch.bool)
        self._scores.known[:] = True  # a clean image has its clean score

    def restarted(self, eps: float) -> "WorstCase":
        """The same images at another budget, from clean, sharing the surrogates that are already trained."""
        other = copy.copy(self)
        other.context = replace(self.context, threat=replace(self.context.threat, eps=eps))
        other._start()
        return other

    @property
    def clean_predictions(self) -> Tensor:
        """The classes of the clean images on the scoring draws, (images, draws)."""
        context = self.context
        return self._clean_scores.complete(context, "scoring clean", context.images, self.draws, self._clean_settled)

    @property
    def predictions(self) -> Tensor:
        """The same for the worst cases. For reporting only: no choice may depend on them."""
        settled = judging.surely_broken(self.margins)
        own = self._scores.complete(self._context(), "scoring", self.images, self.draws, settled)
        return self._or_clean(own, self._is_clean)

    def _or_clean(self, classes: Tensor, clean: Tensor) -> Tensor:
        """An image left as it was keeps its clean score, even where a model's randomness ignores seeds."""
        return torch.where(clean[:, None], self.clean_predictions, classes[:, : self.draws])

    def passes_to_score(self, draws: int) -> int:
        """What `predictions` would still cost at so many draws."""
        clean = self._clean_scores.passes_left(draws, self._clean_settled)
        return clean + self._scores.passes_left(draws, judging.surely_broken(self.margins))

    @property
    def correct(self) -> Tensor:
        """Each image's share of right scoring draws."""
        return statistics.expected(self.predictions, self.context.labels)

    @property
    def right(self) -> Tensor:
        """Each image's share of right choosing draws."""
        return (self.margins < 0).double().mean(1)

    def unbroken(self) -> Tensor:
        """The images that are not surely broken, those closest to the decision boundary first."""
        (left,) = torch.where(~judging.surely_broken(self.margins))
        return left[self.margins[left].mean(1).abs().argsort(stable=True)]

    def try_attack(self, stage: Stage, keep: bool = True) -> Outcome:
        """Runs and judges a stage. Unless `keep` is off, its candidates replace those that do less harm.

        If the clock stops it, it counts as a stage on the images that it had finished.
        """
        context, spent, alone = self._context(stage), self.context.work.spent.copy(), stage.indices is None
        indices = torch.arange(len(context.labels)) if stage.indices is None else stage.indices.sort().values
        attack, batches = self._prepare(stage, replace(context, focus=indices)), context.batches(indices)
        own, before, harm = self.margins.clone(), self.right, self._harm(self.margins)
        scored = (torch.zeros_like(self._scores.classes), torch.zeros_like(self._is_clean)) if alone else None
        claims, finished, stop = list[float](), 0, None
        try:
            for *parts, claim, attacked, leads in context.work.stream(
                stage.name, partial(self._run, context, attack, alone), batches
            ):
                found = _Candidates(*parts)
                own[found.batch] = found.margins
                finished += 1
                claims += [] if claim is None else claim.tolist()
                if scored and found.classes is not None:
                    scored[0][found.batch], scored[1][found.batch] = found.classes, found.clean
                if keep:
                    self._take(stage, found, attacked, leads)
        except Stopped as stopped:
            if not finished:
                raise
            stage, stop, scored, claims = replace(stage, indices=torch.cat(batches[:finished])), stopped, None, []
        right = (own < 0).double().mean(1)
        gains = (before - right).clamp_min(0) * (self._harm(own) - harm > 2 * _STANDARD_ERROR * context.target.random)
        if keep and context.target.habits.batch_dependent and self.right.sum() >= before.sum():
            gains = torch.zeros_like(gains)  # as many were mended by their new company
        # Toward targets, a random model's choosing draws give only an upper bound: those that miss the target.
        so_far = self.right if context.target.random else self.correct
        row = self._row(stage, right if scored else so_far, claims, context.work.spent - spent)
        outcome = Outcome(stage, right, own.mean(1), gains, row, scored)
        if keep:
            self._record(outcome)
        if stop:
            raise stop
        return outcome

    def _take(self, stage: Stage, found: _Candidates, attacked: Tensor, leads: Tensor | None) -> None:
        if leads is not None:
            aimed = torch.ones_like(leads, dtype=torch.bool) if stage.aims is None else stage.aims[attacked]
            self.leads[attacked] = torch.where(aimed, leads, -torch.inf).maximum(self.leads[attacked])
        self._keep_worse(found, [stage.name] * len(found.batch), self._tie_bias(stage, found))

    def _tie_bias(self, stage: Stage, found: _Candidates) -> Tensor:
        """What is known of a candidate before its own few draws, so that luck cannot hand back a weaker one.

        An attack usually does more harm than none. Against an earlier attack, its mean gain over the batch counts, the
        more so the less the images differ beyond chance.
        """
        favoured = self._is_clean[found.batch] | stage.likely_better
        gains = (self._harm(found.margins, found.batch) - self._harm(self.margins[found.batch], found.batch))[~favoured]
        trend = 0.0
        if len(gains) > 3:
            trend = float((gains.mean() / (gains.var() / _STANDARD_ERROR**2 - 1).clamp_min(0.1)).nan_to_num(0))
        return torch.where(favoured, _STANDARD_ERROR, min(max(trend, -3 * _STANDARD_ERROR), 2 * _STANDARD_ERROR))

    def _row(self, stage: Stage, right: Tensor, claims: list[float], spent: Counter[str]) -> AttackResult:
        return AttackResult(
            name=stage.name,
            access=stage.attack.access,
            settings=describe(stage.attack),
            images=len(right if stage.indices is None else stage.indices),
            accuracy=statistics.estimate(right),
            logged_accuracy=sum(claims) / len(claims) if claims else None,
            **{name: spent[name] for name in ("forward", "backward", "seconds")},
        )

    def _record(self, outcome: Outcome) -> None:
        """A stage that goes on to more images, or with a larger surrogate, stays one outcome."""
        if self.outcomes and (last := self.outcomes[-1]).stage.name == outcome.stage.name:
            sums = {
                name: getattr(last.row, name) + getattr(outcome.row, name)
                for name in ("forward", "backward", "seconds")
            }
            apart = last.stage.attack == outcome.stage.attack
            row = outcome.row.model_copy(update=sums | {"images": last.row.images + outcome.row.images * apart})
            outcome = replace(
                outcome,
                right=self.outcomes.pop().right.minimum(outcome.right),
                gains=last.gains + outcome.gains,
                row=row,
            )
        self.outcomes.append(outcome)

    def rows(self) -> list[AttackResult]:
        """The outcomes for a report. A stage on some of the images shows the worst case so far.

        For a random model, only the last of those is scored on fresh draws. The others are estimates from the choosing
        draws, held between that and the clean accuracy.
        """
        labels, final, rows = self.context.labels, statistics.estimate(self.correct), list[AttackResult]()
        ceiling = statistics.estimate(statistics.expected(self.clean_predictions, labels))
        for outcome in self.outcomes:
            if outcome.scored is None:
                ceiling = min(ceiling, outcome.row.accuracy, key=lambda each: each.value)
                accuracy = ceiling = final if ceiling.value < final.value or outcome is self.outcomes[-1] else ceiling
            else:
                accuracy = statistics.estimate(statistics.expected(self._or_clean(*outcome.scored), labels))
            rows.append(outcome.row.model_copy(update={"accuracy": accuracy}))
        return rows

    def absorb(self, other: "WorstCase") -> None:
        """Takes over the candidates of a state whose budget is no larger, where they do more harm."""
        for batch in self.context.batches(torch.arange(len(self.images))):
            self._keep_worse(*other._worst_of(batch))

    def adopt(self, other: "WorstCase", indices: Tensor) -> None:
        """Takes over another state's candidates for these images, whatever harm they do."""
        for batch in self.context.batches(indices):
            self._keep(*other._worst_of(batch), torch.ones_like(batch, dtype=torch.bool))

    def _worst_of(self, batch: Tensor) -> tuple[_Candidates, list[str | None]]:
        classes = self._scores.classes[batch] if self._scores.known[batch].all() else None
        found = _Candidates(batch, self.images[batch], self.margins[batch], self._is_clean[batch], classes)
        return found, [self.found_by[index] for index in batch.tolist()]

    def _context(self, stage: Stage | None = None) -> Context:
        aims = self.rivals if stage is None or stage.aims is None else self.rivals.where(stage.aims, -1)
        return replace(self.context, worst=self.images, aims=aims, stop_margins=self._rounding + 4 * self._noise)

    def _prepare(self, stage: Stage, context: Context) -> Attack:
        if context.threat.eps == 0:
            return stage.attack
        if stage.name not in self._prepared or self._prepared[stage.name][0] is not stage.attack:
            self._prepared[stage.name] = (stage.attack, stage.attack.prepare(context))
        return self._prepared[stage.name][1]

    def _run(self, context: Context, attack: Attack, scored: bool, attacked: Tensor) -> tuple[Tensor | None, ...]:
        found, batch = attack.candidates(context, attacked), attacked
        images = found.images.cpu()
        if context.target.habits.batch_dependent:  # the candidates change the answers for their whole company
            batch = context.company_of(attacked)
            images = self.images[batch].index_put((attacked - batch[0],), images)
        margins, predictions = judging.choose(context, images, batch, self._noise[batch])
        if scored and predictions is None:
            predictions = judging.score(context, images, batch, self.draws)
        same = (images == context.images[batch]).flatten(1).all(1)
        same &= same.all() | (not context.target.habits.batch_dependent)
        margins[same] = self.clean_margins[batch[same]]
        extras = (None if each is None else each.cpu() for each in (found.claim, attacked, found.leads))
        return batch, images, margins, same, predictions, *extras

    def _harm(self, margins: Tensor, batch: Tensor | slice = slice(None)) -> Tensor:
        """An error rate from -1 to 1. A random model's is smoothed, but a rare huge margin cannot sway it."""
        return (
            (margins / (2 * self._noise[batch, None]).clamp_min(1e-30)).clamp(-1, 1).mean(1)
            if self.context.target.random
            else margins[:, 0].sign()
        )

    def _keep_worse(self, found: _Candidates, names: list[str | None], tie_bias: Tensor | float = 0.0) -> None:
        """Compares the harm, and then the mean margin. A company is kept or replaced whole."""
        batch, margins = found.batch, found.margins
        gain = (
            self._harm(margins, batch) - self._harm(self.margins[batch], batch) + tie_bias * self.context.target.random
        )
        further = margins.mean(1) - self.margins[batch].mean(1)
        if self.context.target.habits.batch_dependent:
            gain, further = gain.sum().expand(len(batch)), further.sign().sum().expand(len(batch))
        worse = (gain > 0) | ((gain == 0) & (further > 0))
        if self.context.threat.quantize:  # a clean image that no file could hold gives way to any candidate
            worse |= self._is_clean[batch] & ~in_8_bits(self.context.images[batch])
        self._keep(found, names, worse)

    def _keep(self, found: _Candidates, names: list[str | None], worse: Tensor) -> None:
        batch, images, margins, clean, classes = found
        kept, changed = batch[worse], worse & (images != self.images[batch]).flatten(1).any(1)
        for row in torch.where(changed)[0].tolist():
            self.found_by[int(batch[row])] = None if clean[row] else names[row]
        self.images[batch[changed]] = images[changed]
        self.margins[kept], self._is_clean[kept] = margins[worse], clean[worse]
        self._scores.set(kept, None if classes is None else classes[worse])
        self._scores.known |= self._is_clean
