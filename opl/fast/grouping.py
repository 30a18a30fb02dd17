"""GroupNorm of large maps on a CPU, a few images at a time, so that it needs no fresh pages and stays in cache."""

from typing import Any

import torch
from torch import Tensor

from neurobust.runtime.gradients import first_order
from opl.fast.pixelwise import in_cache, maps_like


def _precise(maps: Tensor, weight: Tensor) -> Tensor:
    """As (B, H x W, C)."""
    return maps.permute(0, 2, 3, 1).flatten(1, 2).to(torch.promote_types(weight.dtype, torch.float32))


def _group_means(by_channel: Tensor, groups: int) -> Tensor:
    """Replaces each channel's value by the mean over its group."""
    grouped = by_channel.unflatten(2, (groups, -1))
    return grouped.mean(3, keepdim=True).expand_as(grouped).flatten(2)


def _write(maps: Tensor, first: Tensor, left: Tensor, right: Tensor) -> None:
    torch.addcmul(first, left, right, out=maps.permute(0, 2, 3, 1).flatten(1, 2))


class GroupNormInBlocks(torch.autograd.Function):
    """`F.group_norm`, with a channels-last result in the precision of the weights."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, groups: int, eps: float) -> Tensor:
        out, means, scales = maps_like(x, dtype=weight.dtype), [], []
        for result, block in in_cache(out, x):
            pixels = _precise(block, weight)
            means.append(_group_means(pixels.mean(1, keepdim=True), groups))
            centred = pixels - means[-1]
            scales.append(_group_means((centred * centred).mean(1, keepdim=True), groups).add(eps).rsqrt_())
            _write(result, bias, centred, scales[-1] * weight)
        ctx.save_for_backward(x, weight, torch.cat(means), torch.cat(scales))
        ctx.groups = groups
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        x, weight, means, scales = ctx.saved_tensors
        by_x, sums = maps_like(x), []
        for result, block, by_out, mean, scale in in_cache(by_x, x, gradient, means, scales):
            centred, by_out = _precise(block, weight) - mean, _precise(by_out, weight)
            by_bias, by_weight = by_out.sum(1, keepdim=True), (centred * by_out).sum(1, keepdim=True) * scale
            share = scale / -centred.shape[1]
            offset, slope = (share * _group_means(each * weight, ctx.groups) for each in (by_bias, by_weight))
            _write(result, torch.addcmul(offset, centred, slope * scale, out=centred), by_out, scale * weight)
            sums.append(torch.cat([by_weight, by_bias], 1))
        by_weight, by_bias = torch.cat(sums).sum(0)
        return by_x, by_weight, by_bias, None, None
