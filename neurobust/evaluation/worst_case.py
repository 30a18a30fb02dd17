"""Keeps each image's worst candidate. One set of draws chooses it, and a fresh set scores it."""

import copy
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from neurobust.attacks import Attack
from neurobust.errors import InputError
from neurobust.evaluation import judging, statistics
from neurobust.inspection.context import Context
from neurobust.report.record import AttackResult
from neurobust.runtime.settings import describe

_STANDARD_ERROR = (2 / judging.CHOOSING_DRAWS) ** 0.5 / 2  # of a difference between two smoothed error rates


@dataclass(frozen=True)
class Stage:
    """One attack of an evaluation, on the images with these indices or on all.

    Attributes:
        aims: For a targeted stage of the audit, which of each image's `rivals` it aims at.
        likely_better: On a random model, its candidate wins where the choosing draws cannot tell the two apart.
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
    """

    stage: Stage
    right: Tensor
    margins: Tensor
    gains: Tensor
    row: AttackResult


class WorstCase:
    """The state of an evaluation at one budget. It starts from the clean images.

    Args:
        attacked: Whether any attack will run. If none will, a random model needs no draws to choose by.

    Attributes:
        images: The worst candidate so far.
        found_by: The name of the stage that gave it, or None while it is the clean image.
        margins: Its margins on the choosing draws, (images, draws).
        rivals: The likeliest wrong classes of each clean image.
        leads: The largest lead of each of those over the true class that any stage has reached.
    """

    def __init__(self, context: Context, draws: int, attacked: bool = True) -> None:
        self.context, self.draws = context, draws
        self._prepared: dict[str, tuple[Attack, Attack]] = {}
        batches = context.batches(torch.arange(len(context.labels)))
        judged = context.work.map("clean", partial(judging.clean, context, draws, attacked), batches)
        self.clean_margins, self.clean_predictions, self.rivals, self.clean_leads, self._rounding = map(
            torch.cat, zip(*judged, strict=True)
        )
        if (bad := (self.clean_predictions < 0).any(1)).any():
            raise InputError(f"The model gives NaN logits on clean image {int(bad.nonzero()[0])}.")
        spread = self.clean_margins.std(1, correction=0)
        self._noise = spread.maximum(spread.median() / 2)
        self._start()

    def _start(self) -> None:
        self.outcomes: list[Outcome] = []
        self.found_by: list[str | None] = [None] * len(self.context.labels)
        self.images, self.margins, self.leads = (
            self.context.images.clone(),
            self.clean_margins.clone(),
            self.clean_leads.clone(),
        )
        self._predictions, self._scored = self.clean_predictions.clone(), torch.ones(len(self.images), dtype=torch.bool)

    def restarted(self, eps: float) -> "WorstCase":
        """The same images at another budget, from clean, sharing the surrogates that are already trained."""
        other = copy.copy(self)
        other.context = replace(self.context, threat=replace(self.context.threat, eps=eps))
        other._start()
        return other

    @property
    def predictions(self) -> Tensor:
        """The classes on the scoring draws, (images, draws). For reporting only: no choice may depend on them."""
        if not self._scored.all():
            context, settled = self._context(), judging.surely_broken(self.margins)
            batches = context.batches(torch.where(~self._scored)[0])

            def score(batch: Tensor) -> Tensor:
                return judging.score(context, self.images[batch], batch, self.draws, settled[batch])

            self._predictions[torch.cat(batches)] = torch.cat(context.work.map("scoring", score, batches))
            self._scored[:] = True
        return self._predictions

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
        """Runs and judges a stage. Unless `keep` is off, its candidates replace those that do less harm."""
        context, spent, alone = self._context(stage), self.context.work.spent.copy(), stage.indices is None
        indices = torch.arange(len(context.labels)) if stage.indices is None else stage.indices.sort().values
        attack, batches = self._prepare(stage, replace(context, focus=indices)), context.batches(indices)
        own, before, harm, correct, claims = self.margins.clone(), self.right, self._harm(self.margins), [], []
        for result in context.work.map(stage.name, partial(self._run, context, attack, alone), batches):
            batch, images, margins, predictions, claim, attacked, leads = result
            own[batch] = margins
            claims += [] if claim is None else [claim]
            correct += [] if predictions is None else [statistics.expected(predictions, context.labels[batch])]
            if keep and leads is not None:
                aimed = torch.ones_like(leads, dtype=torch.bool) if stage.aims is None else stage.aims[attacked]
                self.leads[attacked] = torch.where(aimed, leads, -torch.inf).maximum(self.leads[attacked])
            if keep:
                # An attack usually does some harm, so noise in the choosing draws must not hand the clean image back.
                untouched = (self.images[batch] == context.images[batch]).flatten(1).all(1)
                tie_bias = _STANDARD_ERROR * (untouched | stage.likely_better)
                self._keep_worse(batch, images, margins, predictions, [stage.name] * len(batch), tie_bias)
        right = (own < 0).double().mean(1)
        gains = (before - right).clamp_min(0) * (self._harm(own) - harm > 2 * _STANDARD_ERROR * context.target.random)
        if keep and context.target.habits.batch_dependent and self.right.sum() >= before.sum():
            gains = torch.zeros_like(gains)  # as many were mended by their new company
        spent = context.work.spent - spent
        outcome = Outcome(
            stage,
            right,
            own.mean(1),
            gains,
            self._row(stage, torch.cat(correct) if alone else self.right, claims, spent),
        )
        if keep:
            self._record(outcome)
        return outcome

    def _row(self, stage: Stage, correct: Tensor, claims: list[Tensor], spent: Counter[str]) -> AttackResult:
        return AttackResult(
            name=stage.name,
            access=stage.attack.access,
            settings=describe(stage.attack),
            images=len(correct if stage.indices is None else stage.indices),
            accuracy=statistics.estimate(correct),
            logged_accuracy=torch.cat(claims).double().mean().item() if claims else None,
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
        final, rows = statistics.estimate(self.correct), list[AttackResult]()
        ceiling = statistics.estimate(statistics.expected(self.clean_predictions, self.context.labels))
        for outcome in self.outcomes:
            if outcome.stage.indices is not None:
                ceiling = min(ceiling, outcome.row.accuracy, key=lambda each: each.value)
                ceiling = final if ceiling.value < final.value or outcome is self.outcomes[-1] else ceiling
            rows.append(
                outcome.row if outcome.stage.indices is None else outcome.row.model_copy(update={"accuracy": ceiling})
            )
        return rows

    def absorb(self, other: "WorstCase") -> None:
        """Takes over the candidates of a state whose budget is no larger, where they do more harm."""
        for batch in self.context.batches(torch.arange(len(self.images))):
            names = [other.found_by[index] for index in batch.tolist()]
            self._keep_worse(batch, other.images[batch], other.margins[batch], other.predictions[batch], names)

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
        # An image left as it was keeps its clean score, even where a model's randomness ignores seeds.
        same = (images == context.images[batch]).flatten(1).all(1)
        same &= same.all() | (not context.target.habits.batch_dependent)
        margins[same] = self.clean_margins[batch[same]]
        if predictions is not None:
            predictions[same] = self.clean_predictions[batch[same]]
        extras = (None if each is None else each.cpu() for each in (found.claim, attacked, found.leads))
        return batch, images, margins, predictions, *extras

    def _harm(self, margins: Tensor, batch: Tensor | slice = slice(None)) -> Tensor:
        """An error rate from -1 to 1. A random model's is smoothed, but a rare huge margin cannot sway it."""
        return (
            (margins / (2 * self._noise[batch, None]).clamp_min(1e-30)).clamp(-1, 1).mean(1)
            if self.context.target.random
            else margins[:, 0].sign()
        )

    def _keep_worse(
        self,
        batch: Tensor,
        images: Tensor,
        margins: Tensor,
        predictions: Tensor | None,
        names: list[str | None],
        tie_bias: Tensor | float = 0.0,
    ) -> None:
        """Compares the harm, and then the mean margin. A company is kept or replaced whole."""
        gain = (
            self._harm(margins, batch) - self._harm(self.margins[batch], batch) + tie_bias * self.context.target.random
        )
        further = margins.mean(1) - self.margins[batch].mean(1)
        if self.context.target.habits.batch_dependent:
            gain, further = gain.sum().expand(len(batch)), further.sign().sum().expand(len(batch))
        worse = (gain > 0) | ((gain == 0) & (further > 0))
        kept, changed = batch[worse], (images != self.images[batch]).flatten(1).any(1)
        for row in torch.where(worse & changed)[0].tolist():
            self.found_by[int(batch[row])] = names[row]
        self.images[kept], self.margins[kept], self._scored[kept] = (
            images[worse],
            margins[worse],
            predictions is not None,
        )
        if predictions is not None:
            self._predictions[kept] = predictions[worse]
