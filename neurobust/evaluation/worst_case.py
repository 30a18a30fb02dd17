"""Keeps each image's worst candidate. One set of draws chooses it, and a fresh set scores it."""

import copy
import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from neurobust.attacks import Attack, losses
from neurobust.errors import InputError
from neurobust.evaluation import statistics
from neurobust.inspection.context import Context
from neurobust.report.record import AttackResult
from neurobust.runtime.devices import exact_float32
from neurobust.runtime.seeds import derive_seed, seeded
from neurobust.runtime.settings import describe

_CHOOSING_DRAWS = 8
_STANDARD_ERROR = (2 / _CHOOSING_DRAWS) ** 0.5 / 2  # of a difference between two smoothed error rates


@dataclass(frozen=True)
class Stage:
    """One attack of an evaluation, on the images with these indices or on all."""

    name: str
    attack: Attack
    indices: Tensor | None = None


@dataclass(frozen=True)
class Outcome:
    """What a stage did: each image's share of right draws, and mean margin. One not attacked keeps its worst so far."""

    stage: Stage
    correct: Tensor
    margins: Tensor
    row: AttackResult


class WorstCase:
    """The state of an evaluation at one budget. It starts from the clean images.

    Args:
        attacked: Whether any attack will run. If none will, a random model needs no draws to choose by.

    Attributes:
        images: The worst candidate so far.
        margins: Its margins on the choosing draws, (images, draws).
        predictions: Its classes on the scoring draws, (images, draws).
    """

    def __init__(self, context: Context, draws: int, attacked: bool = True) -> None:
        self.context, self.draws = context, draws
        self._choosing_draws = _CHOOSING_DRAWS if attacked else 1
        self.outcomes: list[Outcome] = []
        self._prepared: dict[str, tuple[Attack, Attack]] = {}
        batches = context.batches(torch.arange(len(context.labels)))
        judged = context.work.map("clean", lambda batch: self._judge(context.take(batch)[0], batch), batches)
        self.clean_margins, self.clean_predictions = map(torch.cat, zip(*judged, strict=True))
        if (bad := (self.clean_predictions < 0).any(1)).any():
            raise InputError(f"The model gives NaN logits on clean image {int(bad.nonzero()[0])}.")
        self.images = context.images.clone()
        self.margins, self.predictions = self.clean_margins.clone(), self.clean_predictions.clone()

    def restarted(self, eps: float) -> "WorstCase":
        """The same images at another budget, from clean, sharing the surrogates that are already trained."""
        other = copy.copy(self)
        other.context = replace(self.context, threat=replace(self.context.threat, eps=eps))
        other.outcomes, other.images = [], self.context.images.clone()
        other.margins, other.predictions = self.clean_margins.clone(), self.clean_predictions.clone()
        return other

    @property
    def correct(self) -> Tensor:
        """Each image's share of right scoring draws. For reporting only: no choice may depend on it."""
        return statistics.expected(self.predictions, self.context.labels)

    def unbroken(self) -> Tensor:
        """The images that are not surely broken, those nearest to breaking first."""
        mean, spread = self.margins.mean(1), self.margins.std(1, correction=0)
        wrong = self.predictions[:, 0] != self.context.labels  # one draw is all there is, and it settles ties
        broken = (mean > 3 * spread) | mean.isinf() if self.context.target.random else wrong
        (left,) = torch.where(~broken)
        return left[mean[left].argsort(descending=True, stable=True)]

    def try_attack(self, stage: Stage, keep: bool = True) -> Outcome:
        """Runs and scores a stage. Unless `keep` is off, its candidates replace those that do less harm."""
        context, before = self.context, self.context.work.spent.copy()
        indices = torch.arange(len(context.labels)) if stage.indices is None else stage.indices.sort().values
        batches, correct, claims = context.batches(indices), self.correct, []
        attack, own_margins = self._prepare(stage, indices), self.margins.mean(1)
        for batch, result in zip(
            batches, context.work.map(stage.name, partial(self._run, attack), batches), strict=True
        ):
            images, claim, margins, predictions = result
            correct[batch] = statistics.expected(predictions, context.labels[batch])
            own_margins[batch] = margins.mean(1)
            claims += [] if claim is None else [claim]
            if keep:
                # An attack usually does some harm, so noise in the choosing draws must not hand the clean image back.
                # The audit needs no such bias: its later stages return to every image that is unbroken.
                tie_bias = _STANDARD_ERROR if stage.indices is None and not self.outcomes else 0.0
                self._keep_worse(batch, images, margins, predictions, tie_bias)
        spent = context.work.spent - before
        row = AttackResult(
            name=stage.name,
            access=stage.attack.access,
            settings=describe(stage.attack),
            images=len(indices),
            accuracy=statistics.estimate(correct if stage.indices is None else self.correct),
            logged_accuracy=torch.cat(claims).double().mean().item() if claims else None,
            **{name: spent[name] for name in ("forward", "backward", "seconds")},
        )
        outcome = Outcome(stage, correct, own_margins, row)
        self.outcomes += [outcome] if keep else []
        return outcome

    def absorb(self, other: "WorstCase") -> None:
        """Takes over the candidates of a state whose budget is no larger, where they do more harm."""
        self._keep_worse(torch.arange(len(self.images)), other.images, other.margins, other.predictions)

    def _prepare(self, stage: Stage, indices: Tensor) -> Attack:
        context = self.context
        if context.threat.eps == 0:
            return stage.attack
        if stage.name not in self._prepared:
            focus = replace(context, focus=indices)
            self._prepared[stage.name] = (stage.attack, stage.attack.prepare(focus))
        original, ready = self._prepared[stage.name]
        return stage.attack if ready is original else ready

    def _run(self, attack: Attack, batch: Tensor) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
        images, claim = attack.candidates(self.context, batch)
        margins, predictions = self._judge(images, batch)
        # An image left as it was keeps its clean score, even where a model's randomness ignores seeds.
        same = (images.cpu() == self.context.images[batch]).flatten(1).all(1)
        margins[same], predictions[same] = self.clean_margins[batch[same]], self.clean_predictions[batch[same]]
        return images.cpu(), None if claim is None else claim.cpu(), margins, predictions

    def _judge(self, images: Tensor, batch: Tensor) -> tuple[Tensor, Tensor]:
        """The same batch meets the same draws, clean or attacked."""
        target, work = self.context.target, self.context.work
        with seeded(derive_seed(work.seed, "judging", int(batch[0])), work.device), exact_float32():
            choosing = target.logits(images, self._choosing_draws)
            scoring = target.logits(images, self.draws) if target.random else choosing
        margins = losses.margin(choosing, self.context.labels[batch].to(work.device)).nan_to_num(math.inf, math.inf)
        return margins.T.cpu(), losses.predictions(scoring).T.cpu()

    def _keep_worse(
        self, batch: Tensor, images: Tensor, margins: Tensor, predictions: Tensor, tie_bias: float = 0.0
    ) -> None:
        """Compares a smoothed error rate, which a rare huge margin cannot sway, and then the mean margin."""
        if self.context.target.random:
            scale = 2 * self.clean_margins[batch].std(1, keepdim=True).clamp_min(1e-30)
            new, old = ((each / scale).clamp(-1, 1).mean(1) for each in (margins, self.margins[batch]))
            new = new + tie_bias
        else:
            labels = self.context.labels[batch]
            new, old = ((each[:, 0] != labels).float() for each in (predictions, self.predictions[batch]))
        worse = (new > old) | ((new == old) & (margins.mean(1) > self.margins[batch].mean(1)))
        kept = batch[worse]
        self.images[kept], self.margins[kept], self.predictions[kept] = (
            images[worse],
            margins[worse],
            predictions[worse],
        )
