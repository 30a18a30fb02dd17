"""The step for N = 2 on a CPU, where complex numbers take a third of the passes over memory.

For z of length 1, the step is a turn: z (1 + i s) / sqrt(1 + s^2), with s = Im(conj(z) y) - w.
"""

from typing import Any

import torch
from torch import Tensor

from neurobust.runtime.gradients import first_order, wanted
from opl.fast.pixelwise import maps_like, run


def _complex(x: Tensor) -> Tensor:
    return torch.view_as_complex(x.contiguous().unflatten(1, (-1, 2)))


def _cos_and_sin(conjugate: Tensor, y: Tensor, frequency: Tensor) -> tuple[Tensor, Tensor]:
    speed = (conjugate * y).imag - frequency
    cos = torch.addcmul(speed.new_ones(()), speed, speed).rsqrt_()
    return cos, speed.mul_(cos)


def _turn(out: Tensor, x: Tensor, y: Tensor, frequency: Tensor) -> None:
    z = _complex(x)
    torch.mul(z, torch.complex(*_cos_and_sin(z.conj_physical(), _complex(y), frequency)), out=_complex(out))


def _turn_gradient(
    by_x: Tensor, by_y: Tensor, gradient: Tensor, x: Tensor, y: Tensor, frequency: Tensor, learning: bool
) -> Tensor | None:
    z, field = _complex(x), _complex(y)
    conjugate = z.conj_physical()
    cos, sin = _cos_and_sin(conjugate, field, frequency)
    turned_back = torch.complex(cos, sin.neg_()).mul_(_complex(gradient))
    by_speed = cos.square_().mul_(conjugate.mul_(turned_back).imag)
    across = torch.complex(by_speed.new_zeros(()), by_speed)
    torch.mul(across, z, out=_complex(by_y))
    torch.sub(turned_back, across.mul_(field), out=_complex(by_x))
    return -by_speed.sum(0) if learning else None


class Turn(torch.autograd.Function):
    """`spheres.Step` for oscillators of two channels and length 1, with one frequency for each."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, y: Tensor, frequency: Tensor) -> Tensor:
        out = maps_like(x)
        run(_turn, [out], [x, y], frequency)
        ctx.save_for_backward(x, y, frequency)
        return out

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x, y, frequency = ctx.saved_tensors
        by_x, by_y = maps_like(x), maps_like(y)
        return by_x, by_y, run(_turn_gradient, [by_x, by_y], [gradient, x, y], frequency, wanted(ctx, 3)[2])
