"""The arithmetic of oscillators, with its gradients written out so that only inputs and results need keeping.

N consecutive channels are one oscillator. Half-precision maps are worked on in float32.
"""

from typing import Any

import torch
from torch import Tensor

from neurobust.runtime.gradients import first_order, wanted
from opl.fast.pixelwise import Matrix, constant, maps_like, mix, run

_SHORTEST = 1e-12  # as in F.normalize
_ROTATION = ((0, -1), (1, 0))  # (a, b) to (b, -a)


def _precise(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _matrix(rows: Matrix, like: Tensor) -> Tensor:
    return constant(rows, _precise(like), like.device)


def _ones(rows: int, columns: int, like: Tensor) -> Tensor:
    return _matrix(((1,) * columns,) * rows, like)


def _inverse_length(x: Tensor, total: Tensor) -> Tensor:
    return mix(x * x, total).clamp_min_(_SHORTEST**2).rsqrt_()


def _tangent(vector: Tensor, x: Tensor, total: Tensor) -> Tensor:
    return torch.addcmul(vector, mix(vector * x, total), x, value=-1)


def _unit(out: Tensor, x: Tensor, total: Tensor) -> None:
    x = x.to(total.dtype)
    torch.mul(x, _inverse_length(x, total), out=out)


def _unit_gradient(by_x: Tensor, gradient: Tensor, x: Tensor, out: Tensor, total: Tensor) -> None:
    torch.mul(_tangent(gradient, out, total), _inverse_length(x.to(total.dtype), total), out=by_x)


class Unit(torch.autograd.Function):
    """Scales each oscillator to length 1."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, oscillator_dim: int) -> Tensor:
        ctx.total, out = _ones(oscillator_dim, oscillator_dim, x), maps_like(x, dtype=_precise(x))
        run(_unit, [out], [x], ctx.total)
        ctx.save_for_backward(x, out)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        by_x = maps_like(gradient)
        run(_unit_gradient, [by_x], [gradient, *ctx.saved_tensors], ctx.total)
        return by_x, None


def _moved(x: Tensor, y: Tensor, along: Tensor, frequency: Tensor, rotation: Tensor) -> Tensor:
    return mix(x, rotation).mul_(frequency).add_(x).add_(y).addcmul_(along, x, value=-1)


def _step(out: Tensor, x: Tensor, y: Tensor, frequency: Tensor, total: Tensor, rotation: Tensor) -> None:
    moved = _moved(x, y, mix(x * y, total), frequency, rotation)
    torch.mul(moved, _inverse_length(moved, total), out=out)


def _step_gradient(
    by_x: Tensor,
    by_y: Tensor,
    gradient: Tensor,
    x: Tensor,
    y: Tensor,
    out: Tensor,
    frequency: Tensor,
    total: Tensor,
    rotation: Tensor,
    learning: bool,
) -> Tensor | None:
    along = mix(x * y, total)
    by_moved = _tangent(gradient, out, total).mul_(_inverse_length(_moved(x, y, along, frequency, rotation), total))
    radial, turned = mix(by_moved * x, total), mix(by_moved, rotation)
    torch.addcmul(by_moved, radial, x, value=-1, out=by_y)
    by_moved.addcmul_(by_moved, along, value=-1).addcmul_(radial, y, value=-1)
    torch.addcmul(by_moved, turned, frequency, value=-1, out=by_x)
    return -turned.mul_(x).sum(0) if learning else None


class Step(torch.autograd.Function):
    """unit(x + rotation(x) + y - <y, x> x), with one frequency for each channel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, frequency: Tensor, oscillator_dim: int) -> Tensor:
        ctx.matrices, out = (_ones(oscillator_dim, oscillator_dim, x), _matrix(_ROTATION, x)), maps_like(x)
        run(_step, [out], [x, y], frequency, *ctx.matrices)
        ctx.save_for_backward(x, y, out, frequency)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        x, y, out, frequency = ctx.saved_tensors
        by_x, by_y, constants = maps_like(x), maps_like(y), (frequency, *ctx.matrices, wanted(ctx, 3)[2])
        return by_x, by_y, run(_step_gradient, [by_x, by_y], [gradient, x, y, out], *constants), None


def _lengths(out: Tensor, pairs: Tensor, bias: Tensor, total: Tensor) -> None:
    pairs = pairs.to(total.dtype)
    torch.add(mix(pairs * pairs, total).sqrt_(), bias, out=out)


def _lengths_gradient(by_pairs: Tensor, gradient: Tensor, pairs: Tensor, total: Tensor, twice: Tensor) -> Tensor:
    pairs, gradient = pairs.to(total.dtype), gradient.to(total.dtype)
    torch.mul(mix(_inverse_length(pairs, total).mul_(gradient), twice), pairs, out=by_pairs)
    return gradient.sum(0)


class Lengths(torch.autograd.Function):
    """The length of each consecutive pair of channels, plus a bias."""

    @staticmethod
    def forward(ctx: Any, pairs: Tensor, bias: Tensor) -> Tensor:
        out = maps_like(pairs, len(bias))
        run(_lengths, [out], [pairs], bias, _ones(2, 1, pairs))
        ctx.save_for_backward(pairs)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        (pairs,) = ctx.saved_tensors
        by_pairs = maps_like(pairs)
        return by_pairs, run(_lengths_gradient, [by_pairs], [gradient, pairs], _ones(2, 1, pairs), _ones(1, 2, pairs))
