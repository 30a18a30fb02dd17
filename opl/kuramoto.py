"""A layer of Kuramoto oscillators on unit spheres."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from opl.coupling import Coupling


def as_complex(x: Tensor) -> Tensor:
    """Views each consecutive pair along the last dimension as one complex number."""
    return torch.view_as_complex(x.contiguous().unflatten(-1, (-1, 2)))


def _as_real(z: Tensor) -> Tensor:
    return torch.view_as_real(z).flatten(-2)


class _CircleStep(torch.autograd.Function):
    """z <- z (1 + i s) / sqrt(1 + s^2), with s = Im(conj(z) y) - w: the step for N = 2."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, field: Tensor, frequency: Tensor) -> Tensor:
        z = as_complex(x)
        speed = (z.conj() * as_complex(field)).imag - frequency
        cos = speed.square().add_(1).rsqrt_()
        turn = torch.complex(cos, speed.mul_(cos))
        ctx.save_for_backward(x, field, turn)
        return _as_real(z * turn)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, field, turn = ctx.saved_tensors
        z = as_complex(x)
        turned_back = as_complex(gradient) * turn.conj()
        by_speed = turn.real.square().mul_((z.conj() * turned_back).imag)
        i_by_speed = torch.complex(by_speed.new_zeros(()), by_speed)
        by_x = turned_back.sub_(as_complex(field) * i_by_speed)
        return _as_real(by_x), _as_real(i_by_speed.mul_(z)), -by_speed.flatten(0, -2).sum(0)


class KuramotoLayer(nn.Module):
    """x <- unit(x + rotation(x) + y - <y, x> x), with y = J x + c, repeated `steps` times.

    N consecutive channels are one oscillator. The rotation takes each channel pair (a, b) to w (b, -a).
    """

    def __init__(self, channels: int, oscillator_dim: int, steps: int, kernel_size: int, shared_rotation: bool) -> None:
        super().__init__()
        self.oscillator_dim, self.steps = oscillator_dim, steps
        self.drive_norm = nn.GroupNorm(channels // oscillator_dim, channels)
        self.coupling = Coupling(channels, kernel_size)
        self.rotation = nn.Parameter(torch.full((2,) if shared_rotation else (channels // 2, 2), 0.5**0.5))

    def forward(
        self, x: Tensor, drive: Tensor, energies: list[Tensor] | None = None, states: list[Tensor] | None = None
    ) -> Tensor:
        """Evolves the NCHW state `x`. Each step appends its energy per image, -sum(x y), to `energies` if given."""
        order, couple = self.coupling.operator(x)
        dtype = torch.promote_types(self.rotation.dtype, torch.float32)  # phases need more than half precision
        drive = self.drive_norm(drive).permute(order).to(dtype).contiguous()
        x = self._unit(x.permute(order).to(dtype).contiguous())
        frequency = self.rotation.norm(dim=-1).to(dtype).expand(x.shape[-1] // 2)
        back = [order.index(d) for d in range(4)]
        for _ in range(self.steps):
            if states is not None:
                states.append(x.permute(back))
            field = drive + couple(x.to(self.rotation.dtype))
            if energies is not None:
                energies.append(-(x * field).movedim(order.index(0), 0).flatten(1).sum(1))
            x = self._step(x, field, frequency)
        if states is not None:
            states.append(x.permute(back))
        return x.permute(back).to(self.rotation.dtype, memory_format=torch.channels_last)

    def _step(self, x: Tensor, field: Tensor, frequency: Tensor) -> Tensor:
        if self.oscillator_dim == 2:
            return _CircleStep.apply(x, field, frequency)
        moved = _as_real(as_complex(x) * (1 - 1j * frequency)) + field
        along = self._grouped(x * field).sum(-1, keepdim=True)
        return self._unit(moved - (along * self._grouped(x)).flatten(-2))

    def _unit(self, x: Tensor) -> Tensor:
        if self.oscillator_dim == 2:
            return _as_real(as_complex(x).sgn())
        return F.normalize(self._grouped(x), dim=-1).flatten(-2)

    def _grouped(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.oscillator_dim))
