"""Square (Andriushchenko et al.): random search on the model's outputs alone."""

import itertools
import math
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from neurobust.attacks import losses
from neurobust.attacks.ascent import stop_margin
from neurobust.attacks.base import Access, Attack
from neurobust.errors import InputError
from neurobust.inspection.target import Target
from neurobust.runtime.devices import worth_a_look
from neurobust.runtime.seeds import seeded
from neurobust.runtime.settings import at_least
from neurobust.threats import L1, L2, Linf, Threat, per_image

_HALVINGS = (0.001, 0.005, 0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8)  # shares of the run at which the square's area halves


@dataclass(frozen=True)
class Square(Attack):
    """Tries a new square of noise at each query, and keeps it where the margin grows.

    A random model judges the old and the new image on the same fresh draws, so a lucky query cannot block later ones.

    Args:
        queries: Squares tried on each image.
        draws: Draws of a random model in each comparison.
        area: Share of the image that the first squares cover.
    """

    access: ClassVar[Access] = "black-box"
    norms = (Linf, L2, L1)
    takes_targets = True
    queries: int = 5000
    draws: int = 1
    area: float = 0.8

    def __post_init__(self) -> None:
        at_least(1, queries=self.queries, draws=self.draws)
        if not 0 < self.area <= 1:
            raise InputError(f"area must be above 0 and at most 1, not {self.area}.")

    def perturb(self, target: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor:
        start, propose = next(moves for norm, moves in _MOVES.items() if isinstance(threat.norm, norm))
        height, width = images.shape[2:]
        enough, found = stop_margin(target, images, labels), images.clone()
        active, change = torch.arange(len(images), device=images.device), start(images, threat.eps)

        def margins_at(changes: Tensor) -> Tensor:
            points = (images + changes).clamp_(0, 1)
            points = (
                torch.cat([threat.rounded(each, images) for each in points])
                if threat.quantize
                else points.flatten(0, 1)
            )
            logits = target.logits(points, self.draws)
            return losses.margin(logits.unflatten(1, (len(changes), -1)), labels).mean(0).nan_to_num(math.inf)

        margin, asked, turns = margins_at(change[None])[0], 0, itertools.count()
        while asked < self.queries:
            look = worth_a_look(next(turns), images.device)
            if look and len(going := torch.where(margin <= enough)[0]) < len(active):
                found[active] = images + change
                active, images, labels = active[going], images[going], labels[going]
                change, margin, enough = change[going], margin[going], enough[going]
                if not len(active):
                    break
            area = self.area / 2 ** sum(asked > share * self.queries for share in _HALVINGS)
            side = min(max(round(math.sqrt(area * height * width)), 1), height, width)
            # A few images leave the batch mostly empty, and few squares are kept, so try several at once.
            tries = 1 if target.random else min(max(target.batch_size // len(active), 1), 4, self.queries - asked)
            proposals = torch.stack([propose(images, change, side, threat.eps) for _ in range(tries)])
            asked += tries
            if target.random:
                seed = int(torch.randint(2**31, ()))
                with seeded(seed, images.device):
                    margin = margins_at(change[None])[0]
                with seeded(seed, images.device):
                    proposed, chosen = margins_at(proposals).max(0)
            else:
                proposed, chosen = margins_at(proposals).max(0)
            best = proposals.take_along_dim(per_image(chosen)[None], 0)[0]
            change, margin = torch.where(per_image(proposed > margin), best, change), torch.maximum(margin, proposed)
        found[active] = images + change
        return found


def _signs(like: Tensor, width: int = 1) -> Tensor:
    return 2 * torch.randint(2, (*like.shape[:2], 1, width), device=like.device).to(like) - 1


def _window(images: Tensor, side: int) -> tuple[slice, ...]:
    top, left = (int(torch.randint(size - side + 1, ())) for size in images.shape[2:])
    return slice(None), slice(None), slice(top, top + side), slice(left, left + side)


def _stripes(images: Tensor, eps: float) -> Tensor:
    return eps * _signs(images, images.shape[3]).expand_as(images)


def _linf_square(images: Tensor, change: Tensor, side: int, eps: float) -> Tensor:
    window, patch, proposal = _window(images, side), eps * _signs(images), change.clone()
    unchanged = (change[window] == patch).flatten(1).all(1)
    proposal[window] = torch.where(per_image(unchanged), -patch, patch)  # or the query would be wasted
    return proposal


def _unit(x: Tensor) -> Tensor:
    return x / x.norm(dim=(2, 3), keepdim=True).clamp_min(1e-12)


def _dipole(side: int, like: Tensor) -> Tensor:
    """A bump beside a dent, of length 1, with a random sign for each image and channel."""
    position = (torch.arange(side, device=like.device).to(like) + 0.5) / side
    across = torch.sin(2 * math.pi * position) if side > 1 else torch.ones_like(position)
    shape = torch.outer(across, torch.sin(math.pi * position)) ** 3
    return _unit(_signs(like) * (shape.T if torch.rand(()) < 0.5 else shape))


def _tiles(images: Tensor, eps: float) -> Tensor:
    height, width = images.shape[2:]
    side = max(min(height, width) // 5, 1)
    rows = [torch.cat([_dipole(side, images) for _ in range(width // side)], 3) for _ in range(height // side)]
    tiled = F.pad(torch.cat(rows, 2), (0, width % side, 0, height % side))
    return eps * _unit(tiled) / images.shape[1] ** 0.5


def _l2_square(images: Tensor, change: Tensor, side: int, eps: float) -> Tensor:
    """Empties one square and all or part of another, and refills the first with all the budget that is then free."""
    filled, emptied = _window(images, side), _window(images, side)
    pattern = _unit(_dipole(side, images) + _unit(change[filled]) * torch.rand(()).item())
    proposal = (images + change).clamp_(0, 1) - images
    proposal[emptied] *= max(2 * torch.rand(()).item() - 1, 0)  # if only whole shares moved, the search would stall
    proposal[filled] = 0
    free = (eps**2 - proposal.square().sum((1, 2, 3), keepdim=True)).clamp_min(0)
    proposal[filled] = pattern * (free / images.shape[1]).sqrt()
    return proposal


def _specks(images: Tensor, eps: float) -> Tensor:
    return L1().project(images + L1().sample(images, eps), images, eps) - images


def _l1_square(images: Tensor, change: Tensor, side: int, eps: float) -> Tensor:
    """Pushes a small square toward black or white, and the projection takes its cost from the faintest changes."""
    window, proposal = _window(images, math.ceil(side / 8)), change.clone()
    proposal[window] += 2 * torch.rand(()).item() * _signs(images)
    return L1().project(images + proposal, images, eps) - images


_MOVES = {Linf: (_stripes, _linf_square), L2: (_tiles, _l2_square), L1: (_specks, _l1_square)}
