"""AugMix's operations on tone, which treat each channel alone.

All but ``sharpness`` are defined on 8-bit values, so they round first. Otherwise the rounding error in a flat area
would be stretched to full contrast, or fall on both sides of a threshold.
"""

import torch
from torch import Tensor
from torch.nn import functional as F


def posterise(images: Tensor, bits: Tensor) -> Tensor:
    """Keep the highest ``bits`` of the eight."""
    step = (8 - bits).exp2().round()
    return _levels(images).div_(step).floor_().mul_(step / 255)


def solarise(images: Tensor, threshold: Tensor) -> Tensor:
    """Invert the values at or above a threshold, which is on the scale of 0 to 255."""
    levels = _levels(images)
    above = (levels - (threshold.ceil() - 1)).clamp_(0, 1)
    return levels.sub_(above, alpha=255).abs_().div_(255)


def autocontrast(images: Tensor, _amount: Tensor) -> Tensor:
    """Stretch each channel to span [0, 1], unless it is flat."""
    levels = _levels(images)
    low, high = levels.amin((2, 3), keepdim=True), levels.amax((2, 3), keepdim=True)
    flat = low == high
    return levels.sub_(low.masked_fill(flat, 0)).div_((high - low).masked_fill(flat, 255))


def equalise(images: Tensor, _amount: Tensor) -> Tensor:
    """Flatten each channel's histogram, unless fewer than 255 of its pixels are darker than its brightest."""
    levels = _levels(images).flatten(2)
    bins = levels.long()
    counts = bins.new_zeros(*bins.shape[:2], 256).scatter_add_(2, bins, bins.new_ones(()).expand_as(bins))
    darker = counts.cumsum(2) - counts
    step = darker.gather(2, levels.amax(2, keepdim=True).long()) // 255
    table = ((darker + step // 2).float() / step.clamp(min=1)).floor_().clamp_(max=255)
    table = table.where(step > 0, torch.arange(256, dtype=table.dtype, device=table.device))
    return table.div_(255).gather(2, bins).view(images.shape)


def sharpness(images: Tensor, change: Tensor) -> Tensor:
    """Scale by 1 + change the distance from a 3x3 blur whose centre weighs 5 in 13. The border stays as it is."""
    if min(images.shape[2:]) < 3:
        return images
    rows = (images[:, :, :-2] + images[:, :, 1:-1]).add_(images[:, :, 2:])
    box = (rows[..., :-2] + rows[..., 1:-1]).add_(rows[..., 2:])
    detail = box.sub_(images[..., 1:-1, 1:-1], alpha=9).mul_(-change / 13)
    return F.pad(detail, (1, 1, 1, 1)).add_(images).clamp_(0, 1)


def _levels(images: Tensor) -> Tensor:
    return (images * 255).round_().clamp_(0, 255)
