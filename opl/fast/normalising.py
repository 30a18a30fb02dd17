"""BatchNorm and ReLU in one pass, for large maps on a CPU, where torch's own take three times as long."""

from typing import Any

import torch
from torch import Tensor, nn

from opl.fast.gradients import first_order, wanted
from opl.fast.pixelwise import maps_like, run


def _activate(out: Tensor, x: Tensor, scale: Tensor, shift: Tensor) -> None:
    torch.addcmul(shift, x, scale, out=out).relu_()


def _through_relu(result: Tensor, gradient: Tensor, out: Tensor, x: Tensor, mean: Tensor | None) -> Tensor | None:
    torch.ops.aten.threshold_backward.grad_input(gradient, out, 0, grad_input=result)
    return None if mean is None else torch.stack([result.sum(0), (x - mean).mul_(result).sum(0)])


def _through_statistics(gradient: Tensor, x: Tensor, scale: Tensor, slope: Tensor, offset: Tensor) -> None:
    torch.addcmul(offset, gradient, scale, out=gradient).addcmul_(x, slope)


class _Activate(torch.autograd.Function):
    """relu(weight (x - mean) / deviation + bias). If `of_batch`, the mean and the deviation are those of x."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, bias: Tensor, x: Tensor, mean: Tensor, deviation: Tensor, of_batch: bool
    ) -> Tensor:
        scale, out = weight / deviation, maps_like(x)
        run(_activate, [out], [x], scale, bias - mean * scale)
        ctx.save_for_backward(x, out, scale, mean, deviation)
        ctx.of_batch = of_batch
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, out, scale, mean, deviation = ctx.saved_tensors
        by_x, summing = maps_like(x), ctx.of_batch or any(wanted(ctx, 2))
        sums = run(_through_relu, [by_x], [gradient, out, x], mean if summing else None)
        by_bias, by_weight = (sums[0], sums[1] / deviation) if summing else (None, None)
        if ctx.of_batch:
            share = scale * (x.shape[1] / x.numel())
            slope = -share * by_weight / deviation
            run(_through_statistics, [by_x], [x], scale, slope, -share * by_bias - slope * mean)
        else:
            by_x.mul_(scale[:, None, None])
        return by_weight, by_bias, by_x, None, None, None


def normalised_relu(norm: nn.BatchNorm2d, x: Tensor) -> Tensor:
    """relu(norm(x)), which in training also updates the running statistics."""
    assert norm.running_mean is not None and norm.running_var is not None and norm.num_batches_tracked is not None
    mean, variance = norm.running_mean.clone(), norm.running_var
    if norm.training:
        seen = norm.num_batches_tracked.add_(1)
        momentum = 1 / int(seen) if norm.momentum is None else norm.momentum
        mean, variance = torch.batch_norm_update_stats(x.detach(), norm.running_mean, norm.running_var, momentum)
    return _Activate.apply(norm.weight[...], norm.bias[...], x, mean, (variance + norm.eps).sqrt(), norm.training)
