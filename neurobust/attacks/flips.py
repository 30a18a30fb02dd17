"""A discrete attack on a hard step that acts on each pixel, such as a threshold or rounding."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from neurobust.attacks import losses
from neurobust.attacks.ascent import stop_margin
from neurobust.attacks.base import Attack
from neurobust.attacks.losses import targeted, untargeted
from neurobust.errors import InputError
from neurobust.inspection.hard_step import HardStep, find_hard_step
from neurobust.inspection.straight_through import straight_through
from neurobust.inspection.target import Target
from neurobust.runtime.settings import at_least
from neurobust.threats import L1, L2, Linf, Threat

_SCALES = 6  # where pixels share the budget, a pixel may move by the whole budget, by half of it, and so on
_BISECTIONS = 12
_TOP_UPS = 4
_SAME = 1e-6


@dataclass(frozen=True)
class PixelFlips(Attack):
    """Finds the least change that takes each pixel over the step, and spends the budget on those that pay best.

    What a flip pays is read from the gradient behind the step. The step is found by watching the model run.

    Args:
        steps: Times that the flips are chosen anew. The budget is released over the first half.
        targets: Aim in turn at each of this many of the likeliest wrong classes.
        draws: Draws of a random model that each gradient is averaged over.
        objective: Takes the step and the gradient from this one of the model's `adaptive_objectives`.
    """

    norms = (Linf, L2, L1)
    takes_targets = True
    steps: int = 40
    targets: int = 3
    draws: int = 4
    objective: str | None = None

    def __post_init__(self) -> None:
        at_least(1, steps=self.steps, targets=self.targets, draws=self.draws)

    def perturb(self, target: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        source = target.with_hint(self.objective)
        if (place := find_hard_step(source, images)) is None:
            raise InputError("PixelFlips found no hard step in this model.")
        step, power = HardStep(source, place), 1 if isinstance(threat.norm, L1) else 2
        moves, effects = _cheapest_moves(step, images, threat)
        guide, enough, logits = step.bypassed(), stop_margin(target, images, labels), target.logits(images, self.draws)
        if not guide.gradient(images, untargeted(labels))[1].nan_to_num(0).any():  # something later blocks it too
            guide = straight_through(source)
        best, best_margin = images.clone(), losses.margin(logits, labels).mean(0)
        for aims in losses.rivals(logits.mean(0), labels).T[: self.targets]:
            if not len(todo := torch.where(best_margin <= enough)[0]):
                break
            loss, own_moves, own_effects = targeted(labels[todo], aims[todo]), moves[:, todo], effects[:, todo]
            pull = guide.gradient(images[todo], loss, self.draws)[1].nan_to_num(0, 0, 0)
            for number in range(1, self.steps + 1):
                gains, share = own_effects * pull.flatten(1), min(2 * number / self.steps, 1)
                budget = math.inf if isinstance(threat.norm, Linf) else share * threat.eps**power
                change = _best_buys(own_moves, gains, budget, power)
                x = (images[todo] + change.view_as(pull)).clamp(0, 1)
                logits, gradient = guide.gradient(x, loss, self.draws)
                judged = logits if source is target else target.logits(x, self.draws)
                margin = losses.margin(judged, labels[todo]).mean(0)
                better = ~(margin <= best_margin[todo])
                best[todo[better]], best_margin[todo[better]] = x[better], margin[better]
                pull = pull.lerp(gradient.nan_to_num(0, 0, 0), 2 / (number + 2))
        return best


def _cheapest_moves(step: HardStep, images: Tensor, threat: Threat) -> tuple[Tensor, Tensor]:
    """Changes to each pixel, and what each does to the step's output there: both (moves, B, pixels).

    A move that does nothing is 0. Where pixels share the budget, each is the shortest that has its effect.
    """
    before = step.output(images)
    moves: list[Tensor] = []
    effects: list[Tensor] = []
    shared = not isinstance(threat.norm, Linf)
    sizes = [min(threat.eps, 1) / 2**scale for scale in range(_SCALES if shared else 1)]
    for size in (*sizes, *(-size for size in sizes)):
        near, far = images, (images + size).clamp(0, 1)
        after = step.output(far)
        effect = (after - before).flatten(1)
        effect = effect * (effect.abs() > _SAME)
        if effects and ((effect == 0) | ((torch.stack(effects) - effect).abs() <= _SAME).any(0)).all():
            continue  # nothing new, as for all but the longest moves under a threshold
        if shared:
            for _ in range(_BISECTIONS):
                middle = (near + far) / 2
                same = (step.output(middle) - after).abs() <= _SAME
                near, far = torch.where(same, near, middle), torch.where(same, middle, far)
            far = far + math.copysign(_SAME, size)  # so that no later rounding takes a pixel back over the step
            if threat.quantize:
                far = (255 * far + math.copysign(0.499, size)).round().clamp(0, 255) / 255
        moves.append((far - images).flatten(1) * (effect != 0))
        effects.append(effect)
    return torch.stack(moves), torch.stack(effects)


def _best_buys(moves: Tensor, gains: Tensor, budget: float, power: int) -> Tensor:
    """A knapsack: at most one move for each pixel, with sizes to this `power` that sum to at most `budget`.

    Moves are (moves, B, pixels). Each pixel takes the one that gains most at a price for each unit of the budget, and
    that price is bisected. What the budget then leaves goes to the pixels that have not moved, best value first.
    """
    costs = moves.abs() ** power

    def bought(price: Tensor | float) -> Tensor:
        profits = gains - price * costs
        chosen, most = torch.zeros_like(moves[0]), torch.zeros_like(moves[0])
        for move, profit in zip(moves, profits, strict=True):
            chosen, most = torch.where(profit > most, move, chosen), most.maximum(profit)
        return chosen

    if budget == math.inf:
        return bought(0.0)
    values = gains / costs.clamp_min(1e-30)
    high = values.amax((0, 2))[:, None].clamp_min(1e-30)
    low = 1e-9 * high
    for _ in range(_BISECTIONS):
        price = low.sqrt() * high.sqrt()
        fits = bought(price).abs().pow(power).sum(1, keepdim=True) <= budget
        low, high = torch.where(fits, low, price), torch.where(fits, price, high)
    change = bought(high)
    for _ in range(_TOP_UPS):
        left = budget - change.abs().pow(power).sum(1, keepdim=True)
        open_values = (values * ((costs <= left) & (change == 0))).transpose(0, 1).flatten(1)
        value, place = open_values.max(1)
        (rows,) = torch.where(value > 0)
        move, pixel = place[rows] // change.shape[1], place[rows] % change.shape[1]
        change[rows, pixel] = moves[move, rows, pixel]
    return change
