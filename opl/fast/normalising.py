"""BatchNorm and ReLU in one pass, for large maps on a CPU, where torch's own take three times as long.

Half-precision maps are worked on in the precision of the weights.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from neurobust.runtime.gradients import first_order, wanted
from opl.fast.pixelwise import maps_like, run


@torch.no_grad()
def _affine(weight: Tensor, bias: Tensor, mean: Tensor, deviation: Tensor) -> tuple[Tensor, Tensor]:
    scale = weight / deviation
    return scale, bias - mean * scale


def _activate(out: Tensor, x: Tensor, scale: Tensor, shift: Tensor) -> None:
    torch.addcmul(shift, x, scale, out=out).relu_()


def _activated(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    run(_activate, [out := maps_like(x)], [x], scale, shift)
    return out


def _through_relu(
    result: Tensor, gradient: Tensor, x: Tensor, scale: Tensor, shift: Tensor, mean: Tensor | None, scaled: bool
) -> Tensor | None:
    x, passed = x.to(scale.dtype), result if result.dtype == scale.dtype else torch.empty_like(x, dtype=scale.dtype)
    torch.ops.aten.threshold_backward.grad_input(gradient, torch.addcmul(shift, x, scale), 0, grad_input=passed)
    sums = None if mean is None else torch.stack([passed.sum(0), (x - mean).mul_(passed).sum(0)])
    result.copy_(passed.mul_(scale) if scaled else passed)
    return sums


def _through_statistics(gradient: Tensor, x: Tensor, scale: Tensor, slope: Tensor, offset: Tensor) -> None:
    torch.addcmul(torch.addcmul(offset, x, slope), gradient, scale, out=gradient)


class _Activate(torch.autograd.Function):
    """relu(weight (x - mean) / deviation + bias). If `of_batch`, the mean and the deviation are those of x."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, bias: Tensor, x: Tensor, mean: Tensor, deviation: Tensor, of_batch: bool
    ) -> Tensor:
        scale, shift = _affine(weight, bias, mean, deviation)
        ctx.save_for_backward(x, scale, shift, mean, deviation)
        ctx.of_batch = of_batch
        return _activated(x, scale, shift)

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, scale, shift, mean, deviation = ctx.saved_tensors
        by_x, summing = maps_like(x), ctx.of_batch or any(wanted(ctx, 2))
        sums = run(_through_relu, [by_x], [gradient, x], scale, shift, mean if summing else None, not ctx.of_batch)
        by_bias, by_weight = (sums[0], sums[1] / deviation) if summing else (None, None)
        if ctx.of_batch:
            share = scale * (x.shape[1] / x.numel())
            slope = -share * by_weight / deviation
            run(_through_statistics, [by_x], [x], scale, slope, -share * by_bias - slope * mean)
        return by_weight, by_bias, by_x, None, None, None


def after_norm_and_relu(function: Callable[[Tensor], Tensor], norm: nn.BatchNorm2d, x: Tensor) -> Tensor:
    """function(relu(norm(x))). Where its gradient needs that argument, it is computed again and not kept."""
    assert norm.running_mean is not None and norm.running_var is not None and norm.num_batches_tracked is not None
    mean, variance = norm.running_mean.clone(), norm.running_var
    if norm.training:
        seen = norm.num_batches_tracked.add_(1)
        momentum = 1 / int(seen) if norm.momentum is None else norm.momentum
        mean, variance = torch.batch_norm_update_stats(x.detach(), norm.running_mean, norm.running_var, momentum)
    deviation = (variance + norm.eps).sqrt()
    activated = _Activate.apply(norm.weight[...], norm.bias[...], x, mean, deviation, norm.training)
    # `pack` lives as long as the graph, so in the end it must hold no tensor.
    recipes = {id(activated): partial(_activated, x.detach(), *_affine(norm.weight, norm.bias, mean, deviation))}

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        return recipes.get(id(tensor), tensor.detach().detach)

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda restore: restore()):
        result = function(activated)
    recipes.clear()
    return result
