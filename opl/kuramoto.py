"""A layer of Kuramoto oscillators on unit spheres."""

import math
from collections.abc import Callable
from typing import cast

import torch
from torch import Tensor, nn

from opl.fast.circle import Turn
from opl.fast.convolution import Convolution, is_stock, operator
from opl.fast.grouping import GroupNormInBlocks
from opl.fast.spheres import Step, Unit

_WORTH_BLOCKS = 2**20  # elements


def _normalised(norm: nn.Module, drive: Tensor, dtype: torch.dtype) -> Tensor:
    """A CPU takes it back to the weights' `dtype` under autocast, as the step would be slower on bfloat16."""
    if drive.is_cpu and is_stock(norm, nn.GroupNorm) and norm.affine and drive.numel() >= _WORTH_BLOCKS:
        return GroupNormInBlocks.apply(drive, norm.weight, norm.bias, norm.num_groups, norm.eps)
    drive = drive.to(dtype) if drive.is_cpu else drive
    return norm(drive).to(drive.dtype, memory_format=torch.channels_last)


class KuramotoLayer(nn.Module):
    """x <- unit(x + rotation(x) + y - <y, x> x), with y = J x + c, repeated `steps` times.

    N consecutive channels are one oscillator. The rotation takes each channel pair (a, b) to w (b, -a).
    `AKOrN` explains the arguments.
    """

    def __init__(
        self,
        channels: int,
        oscillator_dim: int,
        steps: int,
        kernel_size: int,
        shared_rotation: bool,
        coupling_gain: float | None = None,
        drive_gain: float | None = None,
    ) -> None:
        super().__init__()
        self.oscillator_dim, self.steps = oscillator_dim, steps
        self.drive_norm = nn.GroupNorm(channels // oscillator_dim, channels)
        self.coupling: nn.Module = Convolution(channels, channels, kernel_size)
        self.rotation = nn.Parameter(torch.full((2,) if shared_rotation else (channels // 2, 2), 0.5**0.5))
        self.coupling_gain, self.drive_gain = coupling_gain, drive_gain
        self.drive_norm.requires_grad_(drive_gain is None)
        self.rotation.requires_grad_(drive_gain is None)

    def forward(
        self,
        x: Tensor,
        drive: Tensor,
        given: bool,
        gradient_steps: int | None,
        energies: list[Tensor] | None,
        states: list[Tensor] | None,
    ) -> Tensor:
        """Evolves the NCHW state `x`, which is `given` if a user chose it. `AKOrN` explains the other arguments."""
        x = Unit.apply(x, self.oscillator_dim)
        drive = _normalised(self.drive_norm, drive, self.rotation.dtype)
        if self.drive_gain is not None:
            drive = self.drive_gain * drive
        couple = self._coupling_for(x)
        frequency = self.rotation.norm(dim=-1).to(x.dtype).expand(x.shape[1] // 2).contiguous()
        if states is not None:
            states.append(x)
        cut = -1 if gradient_steps is None else max(self.steps - gradient_steps, 0)
        for step in range(self.steps):
            if step <= cut:
                x = x.detach()
            field = couple(x, drive)
            if energies is not None:
                energies.append(-(x * field).sum((1, 2, 3)))
            # A given state may hold zeros, which have length 1 only after the first step.
            if self.oscillator_dim == 2 and x.is_cpu and field.dtype == x.dtype and (step or not given):
                x = Turn.apply(x, field, frequency)
            else:
                x = Step.apply(x, field, frequency.repeat_interleave(2), self.oscillator_dim)
            if states is not None:
                states.append(x)
        return x.to(self.rotation.dtype)

    def _coupling_for(self, like: Tensor) -> Callable[..., Tensor]:
        """Maps x and c to J x + c."""
        if self.coupling_gain is None:
            return operator(self.coupling, like, self.steps)
        kernel = cast(Tensor, self.coupling.weight)
        initial_norm = math.sqrt(len(kernel) / 3)  # PyTorch starts each filter at a mean squared norm of 1/3
        return operator(self.coupling, like, self.steps, self.coupling_gain * initial_norm / kernel.norm())
