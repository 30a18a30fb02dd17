"""AugMix (Hendrycks et al., 2020): a random convex mixture of an image and three randomly distorted copies."""

from typing import NamedTuple

import torch
from torch import Tensor

from . import colour, geometry, tone
from .chains import SKIP, Chains, Operation, apply_chains_

WIDTH = 3
MAX_DEPTH = 3


def _either_way(largest: float) -> tuple[float, ...]:
    """The three mildest of ten even steps from 0 to ``largest``, with both signs."""
    return tuple(sign * largest * level / 9 for sign in (1, -1) for level in range(3))


# Each operation with its six equally likely amounts, at torchvision's default severity of 3.
AMOUNTS: dict[Operation, tuple[float, ...]] = {
    geometry.shear_x: _either_way(0.3),
    geometry.shear_y: _either_way(0.3),
    geometry.slide_x: _either_way(1 / 3),
    geometry.slide_y: _either_way(1 / 3),
    geometry.rotate: _either_way(30),
    tone.posterise: (4, 4, 3) * 2,
    tone.solarise: (255, 255 * 8 / 9, 255 * 7 / 9) * 2,
    tone.autocontrast: (0,) * 6,
    tone.equalise: (0,) * 6,
    colour.brightness: _either_way(0.9),
    colour.saturation: _either_way(0.9),
    colour.contrast: _either_way(0.9),
    tone.sharpness: _either_way(0.9),
}


class Mixture(NamedTuple):
    """``WIDTH`` consecutive chains per image, and a row of weights: the original's, then one for each chain."""

    chains: Chains
    weights: Tensor


def draw_mixture(count: int) -> Mixture:
    """Draw chains of one to three operations, a uniform weight for the original, and a uniform split of the rest."""
    device = "cpu"
    table = torch.tensor(list(AMOUNTS.values()), dtype=torch.float32, device=device)
    choices, levels = (torch.randint(size, (count * WIDTH, MAX_DEPTH), device=device) for size in table.shape)
    last = torch.randint(MAX_DEPTH, (count * WIDTH, 1), device=device)
    unused = torch.arange(MAX_DEPTH, device=device) > last

    original = table.new_empty(count, 1).uniform_()
    shares = table.new_empty(count, WIDTH).exponential_()  # Dirichlet(1, 1, 1) once normalised
    weights = torch.cat([original, (1 - original) * shares / shares.sum(1, keepdim=True)], dim=1)
    return Mixture(Chains(choices.masked_fill(unused, SKIP), table[choices, levels]), weights)


def mix(images: Tensor, mixture: Mixture) -> Tensor:
    """Apply a draw of ``draw_mixture``."""
    copies = apply_chains_(images.repeat_interleave(WIDTH, dim=0), mixture.chains, list(AMOUNTS))
    original, *weights = mixture.weights.to(images.device, non_blocking=True)[..., None, None, None].unbind(1)
    mixed = images * original
    for index, weight in enumerate(weights):
        mixed.addcmul_(copies[index::WIDTH], weight)
    return mixed
