"""AKOrN written as its equations read: the tests' oracle and the benchmarks' baseline.

Its state dict has the key layout of the authors' code.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class _Named(nn.Module):
    """Holds parts under given names, and calls the one named `fn`."""

    def __init__(self, **parts: nn.Module | nn.Parameter) -> None:
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x: Tensor) -> Tensor:
        return self.get_submodule("fn")(x)


def _block(width: int) -> nn.Module:
    return _Named(fn=nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1)))


class _Layer(nn.ModuleList):
    def __init__(self, index: int, width: int, n: int, steps: int, shared_rotation: bool) -> None:
        size = (9, 7, 5)[min(index, 2)]
        transition = nn.Conv2d(width // 2, width, 3, 2 if index < 3 else 1, 1) if index else nn.Identity()
        omega = nn.Parameter(torch.full((2,) if shared_rotation else (width // 2, 2), 0.5**0.5))
        oscillators = _Named(
            c_norm=nn.GroupNorm(width // n, width),
            connectivity=nn.Conv2d(width, width, size, padding=size // 2),
            omg=_Named(omg_param=omega),
        )
        readout = [
            _Named(invconv=nn.Conv2d(width, 2 * width, 3, padding=1), bias=nn.Parameter(torch.zeros(width))),
            _Named(fn=_Named(fn=nn.Sequential(_block(width), _block(width)))),
            _block(width),
        ]
        super().__init__([nn.ModuleList([transition, transition]), nn.Identity(), oscillators, nn.ModuleList(readout)])
        self.n, self.steps = n, steps

    def forward(self, x: Tensor, c: Tensor, energies: list[Tensor] | None) -> tuple[Tensor, Tensor]:
        part = self.get_submodule
        x, c = self._unit(part("0.0")(x)), part("2.c_norm")(part("0.1")(c))
        w = self.get_parameter("2.omg.omg_param").norm(dim=-1).reshape(-1, 1, 1)
        for _ in range(self.steps):
            y = part("2.connectivity")(x) + c
            if energies is not None:
                energies.append(-(x * y).sum((1, 2, 3)))
            rotation = torch.stack([w * x[:, 1::2], -w * x[:, 0::2]], 2).flatten(1, 2)
            along = (self._grouped(x * y).sum(2, keepdim=True) * self._grouped(x)).flatten(1, 2)
            x = self._unit(x + rotation + y - along)
        c = part("3.0.invconv")(x).unflatten(1, (-1, 2)).norm(dim=2) + self.get_parameter("3.0.bias")[:, None, None]
        return x, part("3.2")(c + part("3.1")(c))

    def _grouped(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (-1, self.n))

    def _unit(self, x: Tensor) -> Tensor:
        return F.normalize(self._grouped(x), dim=2).flatten(1, 2)


class PlainAKOrN(nn.Module):
    """Takes the arguments of `opl.AKOrN` that shape the weights."""

    def __init__(
        self,
        channels: int = 128,
        oscillator_dim: int = 2,
        steps: int = 3,
        layers: int = 3,
        num_classes: int = 10,
        in_channels: int = 3,
        shared_rotation: bool = True,
    ) -> None:
        super().__init__()
        self.register_buffer("gamma", torch.ones(1))
        self.conv0 = nn.Conv2d(in_channels, channels, 3, padding=1, bias=False)
        self.layers = nn.ModuleList(
            _Layer(index, channels * 2**index, oscillator_dim, steps, shared_rotation) for index in range(layers)
        )
        self.feature_dim = channels * 2 ** (layers - 1)
        self.out = nn.Linear(self.feature_dim, num_classes)

    def forward(
        self, images: Tensor, initial_state: Tensor | None = None, energies: list[Tensor] | None = None
    ) -> Tensor:
        return self.out(self.features(images, initial_state, energies))

    def features(
        self, images: Tensor, initial_state: Tensor | None = None, energies: list[Tensor] | None = None
    ) -> Tensor:
        c = self.conv0(2 * images - 1)
        x = torch.randn_like(c) if initial_state is None else initial_state
        for layer in self.layers:
            x, c = layer(x, c, energies)
        return c.mean((2, 3))
