"""Clean images that are not in 8 bits, under a threat that asks for that."""

import torch
from torch import Tensor

from neurobust.data.store import pieces
from neurobust.errors import InputError
from neurobust.inspection.context import Context


def _rounding(images: Tensor) -> Tensor:
    return (255 * images).round() / 255 - images


def in_8_bits(images: Tensor) -> Tensor:
    """Whether each image's pixels are multiples of 1/255."""
    return _rounding(images).abs().flatten(1).amax(1) < 1e-6


def to_round(context: Context) -> Tensor:
    """The indices of the images that an 8-bit file would change, if the threat asks for one."""
    if not context.threat.quantize:
        return torch.arange(0)
    return torch.where(~torch.cat([in_8_bits(part) for part in pieces(context.images)]))[0]


def check_rounding(context: Context, eps: float) -> None:
    """Refuses a budget that does not even pay for the rounding."""
    if not len(to_round(context)):
        return
    most = max(float(context.threat.norm.size(_rounding(part)).max()) for part in pieces(context.images))
    if most > eps:
        raise InputError(
            f"quantize needs a budget of {most:.3g} just to round these images to 8 bits, and has {eps:g}. "
            "Round them first, with (255 * images).round() / 255."
        )
