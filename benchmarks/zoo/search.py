"""The Linf searches from which the hand-written attacks are made. They share no code with the audit."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Logits for images, given a softness that falls from 1 to 0. Several draws for each image stack in a first dimension.
Guide = Callable[[Tensor, float], Tensor]
Loss = Callable[[Tensor], Tensor]
# Yields candidates for the images, at a budget, that raise a loss of the logits.
Search = Callable[[Tensor, float, Loss], Iterator[Tensor]]


def backward_as(value: Tensor, proxy: Tensor) -> Tensor:
    """The value, with the proxy's gradient."""
    return value.detach() + (proxy - proxy.detach())


def softened(net: nn.Module, x: Tensor, softness: float) -> Tensor:
    """A sequential network's output, with a gradient that also passes through ReLUs that are nearly on."""
    for layer in net.children():
        if isinstance(layer, nn.ReLU) and softness > 0:
            x = backward_as(x.relu(), x * torch.sigmoid(x.detach() / (0.2 * softness * x.detach().std())))
        else:
            x = layer(x)
    return x


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """How far the best wrong class is above the true one."""
    true = F.one_hot(labels, logits.shape[-1]).bool()
    return logits.masked_fill(true, -math.inf).amax(-1) - (logits * true).sum(-1)


def log_odds(logits: Tensor, labels: Tensor, rivals: Tensor) -> Tensor:
    """The log odds of the classes that `rivals` marks against the true one. Over draws, those of the mean."""
    true = F.one_hot(labels, logits.shape[-1])
    odds = logits.masked_fill(~rivals, -math.inf).logsumexp(-1) - (logits * true).sum(-1)
    return odds if odds.dim() == 1 else F.logsigmoid(odds / 4).logsumexp(0) - F.logsigmoid(-odds / 4).logsumexp(0)


@torch.enable_grad()
def _gradient(guide: Guide, loss: Loss, x: Tensor, progress: float) -> Tensor:
    x = x.detach().requires_grad_()
    gradient = torch.autograd.grad(loss(guide(x, max(0, 1 - 1.25 * progress))).sum(), x)[0].nan_to_num()
    return gradient / gradient.abs().mean((1, 2, 3), keepdim=True).clamp(min=1e-30)


def ascent(guide: Guide, steps: int, momentum: float = 0.6, first_step: float = 1.0) -> Search:
    """Sign ascent with momentum from a random start. The step, a share of the budget, falls on a cosine."""

    def search(images: Tensor, eps: float, loss: Loss) -> Iterator[Tensor]:
        low, high = (images - eps).clamp(min=0), (images + eps).clamp(max=1)
        x, velocity = torch.lerp(low, high, torch.rand_like(images)), torch.zeros_like(images)
        for step in range(steps):
            velocity = momentum * velocity + _gradient(guide, loss, x, step / steps)
            size = first_step * eps * (1 + math.cos(math.pi * step / steps)) / 2
            x = (x + size * velocity.sign()).clamp(low, high)
            yield x

    return search


def level_changes(encode: nn.Module, net: nn.Module, steps: int, values: int) -> Search:
    """Moves ever fewer random pixels of grey images to the one of a few values whose code the gradient likes best."""

    def search(images: Tensor, eps: float, loss: Loss) -> Iterator[Tensor]:
        shifts = torch.linspace(-eps, eps, values, device=images.device)
        choices = torch.stack([(images + shift).clamp(0, 1) for shift in shifts])
        codes = torch.stack([encode(choice) for choice in choices])
        x, velocity = images, torch.zeros_like(codes[0])
        for step in range(steps):
            velocity = 0.6 * velocity + _gradient(partial(softened, net), loss, encode(x), step / steps)
            best = (codes * velocity).sum(2, keepdim=True).max(0, keepdim=True).indices
            moved = torch.rand_like(images) < 0.5 * (1 - step / steps) ** 2 + 0.02
            x = torch.where(moved, choices.gather(0, best)[0], x)
            yield x

    return search


@torch.no_grad()
def worst_case(
    model: nn.Module,
    images: Tensor,
    labels: Tensor,
    eps: float,
    searches: Sequence[Search],
    targets: int = 9,
    every: int = 1,
    draws: int = 1,
) -> Tensor:
    """Runs each search against all wrong classes and then against single ones, on the images that still hold.

    Args:
        model: Judges the candidates.
        images: Clean images.
        labels: Their classes.
        eps: The budget.
        searches: Yield the candidates.
        targets: Number of single classes, in the order of their scores after the first searches.
        every: Judge one candidate in so many.
        draws: Calls of the model for each judgement.
    """
    best, errors, scores = images.clone(), images.new_full((len(images),), -1.0), model(images).clone()
    others = ~F.one_hot(labels, scores.shape[1]).bool()

    def run(rivals: Tensor) -> None:
        for search in searches:
            (held,) = torch.where(errors < 1)
            if not len(held):
                return
            loss = partial(log_odds, labels=labels[held], rivals=rivals[held])
            for count, x in enumerate(search(images[held], eps, loss), 1):
                if count % every:
                    continue
                logits = torch.stack([model(x) for _ in range(draws)])
                closeness = torch.sigmoid(margin(logits, labels[held]).mean(0) / 10)  # breaks ties
                error = (logits.argmax(2) != labels[held]).float().mean(0) + closeness / (2 * draws)
                better = error > errors[held]
                kept = held[better]
                best[kept], errors[kept], scores[kept] = x[better], error[better], logits.mean(0)[better]

    run(others)
    for target in scores.masked_fill(~others, -math.inf).topk(targets).indices.T:
        run(F.one_hot(target, scores.shape[1]).bool())
    return best
