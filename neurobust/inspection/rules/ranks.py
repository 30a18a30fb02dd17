"""A median or other rank filter outside torch."""

from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from neurobust.inspection.effects import spread
from neurobust.inspection.rewiring import Rewiring
from neurobust.inspection.rules.base import Rule

_SIDES = (3, 5)
_FOUND = 0.99  # of the pixels away from the border


@dataclass(frozen=True)
class RankFilter(Rule):
    """Where each pixel comes back as one of its neighbours, its gradient is shared among those of nearly that value."""

    copies = True
    softness: float = 0.3

    def __str__(self) -> str:
        return f"a smooth copy of a median filter ({self.softness:.2g})"

    def begin(self, run: Rewiring) -> None:
        run.twin = lambda before, after: _twin(before, after, self.softness * run.heat)


def _twin(before: Tensor, after: Tensor, softness: float) -> Tensor | None:
    for side in (each for each in _SIDES if each < min(before.shape[2:])):
        padded, inside = F.pad(before, [side // 2] * 4, "replicate"), slice(side // 2, -(side // 2))
        windows = F.unfold(padded, side).view(*before.shape[:2], -1, *before.shape[2:])
        distances = (windows.detach() - after[:, :, None]).abs()
        found = distances.amin(2) < 1 / 255  # it may have been cast to 8 bits
        if found[..., inside, inside].float().mean() > _FOUND:
            shares = (-distances / (softness * spread(after - before))).softmax(2)
            return (shares * windows).sum(2)
    return None
