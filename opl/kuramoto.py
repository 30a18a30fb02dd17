"""A layer of Kuramoto oscillators on unit spheres."""

import torch
from torch import Tensor, nn

from opl.convolution import Convolution
from opl.spheres import Step, Unit


class KuramotoLayer(nn.Module):
    """x <- unit(x + rotation(x) + y - <y, x> x), with y = J x + c, repeated `steps` times.

    N consecutive channels are one oscillator. The rotation takes each channel pair (a, b) to w (b, -a).
    """

    def __init__(self, channels: int, oscillator_dim: int, steps: int, kernel_size: int, shared_rotation: bool) -> None:
        super().__init__()
        self.oscillator_dim, self.steps = oscillator_dim, steps
        self.drive_norm = nn.GroupNorm(channels // oscillator_dim, channels)
        self.coupling = Convolution(channels, channels, kernel_size)
        self.rotation = nn.Parameter(torch.full((2,) if shared_rotation else (channels // 2, 2), 0.5**0.5))

    def forward(
        self, x: Tensor, drive: Tensor, energies: list[Tensor] | None = None, states: list[Tensor] | None = None
    ) -> Tensor:
        """Evolves the NCHW state `x`. See `AKOrN.features` for the two lists."""
        x = Unit.apply(x, self.oscillator_dim)
        drive = self.drive_norm(drive).to(drive.dtype, memory_format=torch.channels_last)
        couple = self.coupling.operator(x, self.steps)
        frequency = self.rotation.norm(dim=-1, keepdim=True).to(x.dtype).expand(x.shape[1] // 2, 2).flatten()
        if states is not None:
            states.append(x)
        for _ in range(self.steps):
            field = couple(x, drive)
            if energies is not None:
                energies.append(-(x * field).sum((1, 2, 3)))
            x = Step.apply(x, field, frequency, self.oscillator_dim)
            if states is not None:
                states.append(x)
        return x.to(self.rotation.dtype)
