"""Colour jitter and its parts. Those that need RGB leave images with any other number of channels alone."""

import torch
from torch import Tensor

from .chains import SKIP, Chains, apply_chains_


def brightness(images: Tensor, change: Tensor) -> Tensor:
    """Scale the distance from black by 1 + change."""
    return (images * (1 + change)).clamp_(0, 1)


def contrast(images: Tensor, change: Tensor) -> Tensor:
    """Scale the distance from the image's mean grey by 1 + change."""
    mean = _luma(images.mean((2, 3), keepdim=True)).mean(1, keepdim=True)
    return (images * (1 + change)).sub_(mean * change).clamp_(0, 1)


def saturation(images: Tensor, change: Tensor) -> Tensor:
    """Scale the distance from each pixel's own grey by 1 + change."""
    return _towards_grey_(images.clone(), -change).clamp_(0, 1)


def hue(images: Tensor, turns: Tensor) -> Tensor:
    """Turn the HSV hue by a fraction of the circle.

    Measured in sixths of the circle from red, a hue is 1 + (g + b - r - min) / (max - min), with the sign of g - b.
    A channel is at the maximum within one sixth of its own hue, and falls linearly to the minimum at two sixths.
    Unlike the usual six cases, this needs no masks, which are slow on a CPU.
    """
    if images.shape[1] != 3:
        return images
    red, green, blue = images.split(1, dim=1)
    low = images.amin(1, keepdim=True)
    chroma = images.amax(1, keepdim=True).sub_(low)
    sixths = (green - red).add_(blue - low).div_(chroma.clamp(min=1e-12)).add_(1).copysign_(green - blue)
    primaries = torch.arange(3, dtype=images.dtype, device=images.device).view(3, 1, 1) / 3
    away = sixths.div_(6) + (turns - primaries)
    share = away.sub_(away.round()).abs_().mul_(-6).add_(2).clamp_(0, 1)
    return share.mul_(chroma).add_(low)


def greyscale_(images: Tensor, chosen: Tensor) -> Tensor:
    """Remove the colour from the images for which ``chosen`` is true, in place."""
    return _towards_grey_(images, chosen.float().view(-1, 1, 1, 1))


JITTER = (brightness, contrast, saturation, hue)


def draw_jitter(count: int, probability: float) -> Chains:
    """Draw an order of ``JITTER`` for each image, with changes of up to 0.4, or 0.1 of a turn for the hue."""
    keys, amounts, coins = torch.rand(3, count, len(JITTER), dtype=torch.float32, device="cpu")
    order = keys.argsort(dim=1)
    limits = torch.full_like(amounts, 0.4).masked_fill(order == JITTER.index(hue), 0.1)
    return Chains(order.masked_fill(coins[:, :1] >= probability, SKIP), (2 * amounts - 1) * limits)


def jitter_(images: Tensor, chains: Chains) -> Tensor:
    """Apply a draw of ``draw_jitter`` in place."""
    return apply_chains_(images, chains, JITTER)


def _towards_grey_(images: Tensor, weight: Tensor) -> Tensor:
    if images.shape[1] != 3:
        return images
    grey = _luma(images).mul_(weight)
    return images.mul_(1 - weight).add_(grey)  # lerp is slower when it broadcasts


def _luma(images: Tensor) -> Tensor:
    """The BT.601 grey of RGB images, as one channel; other images are their own grey."""
    if images.shape[1] != 3:
        return images
    red, green, blue = images.split(1, dim=1)
    return (0.2989 * red).add_(green, alpha=0.587).add_(blue, alpha=0.114)
