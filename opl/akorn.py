"""AKOrN: artificial Kuramoto oscillatory neurons (Miyato et al., ICLR 2025), with convolutional coupling."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import torch
from torch import Tensor, nn

from neurobust.errors import InputError
from neurobust.runtime.products import cpu_multiplies
from neurobust.runtime.settings import arguments_of, at_least, recorded
from neurobust.training.flops import products
from opl import reference
from opl.fast import memory
from opl.fast.convolution import Convolution
from opl.kuramoto import KuramotoLayer
from opl.readout import Readout

_KERNEL_SIZES = (9, 7, 5)  # deeper layers keep the last
_STORED_STATE_SIZE = 32


def _cpu_autocast_pays() -> bool:
    return cpu_multiplies(torch.get_autocast_dtype("cpu"))


class AKOrN(nn.Module):
    """Classifies images of any size with layers of coupled oscillators that start in a random state.

    Args:
        channels: Width of the first layer. Each further layer doubles it.
        oscillator_dim: Dimension of one oscillator, N. Even, and a divisor of `channels`.
        steps: Kuramoto steps in each layer, T.
        layers: Number of layers, L.
        num_classes: Number of logits.
        in_channels: Channels of an image.
        shared_rotation: One natural frequency for a whole layer, not one for each pair of channels.
        deterministic: Start every image from one stored state, tiled to its size, not from a new random one.
        draws: In eval mode, give the log of the mean softmax of this many random starts.
        gradient_steps: In train mode, let the gradient through only the last so many steps of each layer, and into no
            state before them. It does not touch eval mode, which attacks use.
        coupling_gain: Rescale each coupling so that its kernel's norm is always this many times that of a new one.
            Training then changes only its direction.
        drive_gain: Multiply each layer's normalised drive by this. Training then leaves alone that norm's scale and
            bias, and the natural frequency that the drive competes with.
    """

    stored_state: Tensor | None

    @recorded
    def __init__(
        self,
        channels: int = 128,
        oscillator_dim: int = 2,
        steps: int = 3,
        layers: int = 3,
        num_classes: int = 10,
        in_channels: int = 3,
        shared_rotation: bool = True,
        deterministic: bool = False,
        draws: int = 1,
        gradient_steps: int | None = None,
        coupling_gain: float | None = None,
        drive_gain: float | None = None,
    ) -> None:
        super().__init__()
        at_least(1, channels=channels, steps=steps, layers=layers, in_channels=in_channels, draws=draws)
        at_least(1, gradient_steps=gradient_steps)
        at_least(2, oscillator_dim=oscillator_dim, num_classes=num_classes)
        for name, gain in (("coupling_gain", coupling_gain), ("drive_gain", drive_gain)):
            if gain is not None and not 0 < gain < math.inf:
                raise InputError(f"{name} must be above 0 and finite, not {gain}.")
        if oscillator_dim % 2 or channels % oscillator_dim:
            raise InputError(f"oscillator_dim must be even and divide channels ({channels}), not {oscillator_dim}.")
        self.draws, self.gradient_steps = draws, gradient_steps
        self._attack_steps: int | None = None
        widths = [channels * 2**layer for layer in range(layers)]
        self.feature_dim = widths[-1]
        self.stem = nn.Conv2d(in_channels, channels, 3, padding=1, bias=False)
        self.transitions = nn.ModuleList(
            Convolution(width, 2 * width, 3, stride=2 if layer < 2 else 1) for layer, width in enumerate(widths[:-1])
        )
        self.oscillators = nn.ModuleList(
            KuramotoLayer(
                width, oscillator_dim, steps, _KERNEL_SIZES[min(layer, 2)], shared_rotation, coupling_gain, drive_gain
            )
            for layer, width in enumerate(widths)
        )
        self.readouts = nn.ModuleList(Readout(width) for width in widths)
        self.head = nn.Linear(widths[-1], num_classes)
        state = torch.randn(channels, _STORED_STATE_SIZE, _STORED_STATE_SIZE) if deterministic else None
        self.register_buffer("stored_state", state)
        self._memory = memory.claim()

    @classmethod
    def from_reference(
        cls, source: str | Path | Mapping[str, Tensor], oscillator_dim: int = 2, steps: int = 3, draws: int = 1
    ) -> "AKOrN":
        """Loads weights saved by the AKOrN or OPL authors' code, in eval mode.

        N and T leave no trace in the weights, so give the ones the model was trained with.
        """
        weights = reference.translate(source)
        net = cls(oscillator_dim=oscillator_dim, steps=steps, draws=draws, **reference.architecture(weights))
        net.load_state_dict(weights)
        return net.eval()

    def forward(self, images: Tensor, initial_state: Tensor | None = None) -> Tensor:
        """Maps NCHW images in [0, 1] to logits. `initial_state`, (B, channels, H, W), fixes the draw."""
        if self.training or self.draws == 1 or initial_state is not None:
            return self.head(self.features(images, initial_state))
        each = torch.stack([self.head(self.features(images)).log_softmax(1) for _ in range(self.draws)])
        return each.logsumexp(0) - math.log(self.draws)

    def features(
        self,
        images: Tensor,
        initial_state: Tensor | None = None,
        energies: list[Tensor] | None = None,
        states: list[Tensor] | None = None,
    ) -> Tensor:
        """The last drive, averaged over positions.

        Args:
            energies: Receives each step's energy per image, in order.
            states: Receives each layer's NCHW state on entry and after every step.
        """
        if torch.compiler.is_exporting():
            raise NotImplementedError("AKOrN chooses its methods as it runs, so it cannot be exported.")
        if torch.compiler.is_compiling():  # the parts that gain from compiling see to that themselves
            return torch.compiler.disable(self.features)(images, initial_state, energies, states)
        if images.is_cpu and torch.is_autocast_enabled("cpu") and not _cpu_autocast_pays():
            with torch.autocast("cpu", enabled=False):
                return self.features(images, initial_state, energies, states)
        drive = self.stem((2 * images - 1).contiguous(memory_format=torch.channels_last))
        x = self._draw(drive) if initial_state is None else initial_state
        if x.shape != drive.shape:
            raise InputError(f"initial_state must have shape {tuple(drive.shape)}, not {tuple(x.shape)}.")
        gradient_steps = self.gradient_steps if self.training else self._attack_steps
        for layer, (oscillators, readout) in enumerate(zip(self.oscillators, self.readouts, strict=True)):
            if layer:
                transition = self.transitions[layer - 1]
                x, drive = transition(x), transition(drive)
            x = oscillators(x, drive, x is initial_state, gradient_steps, energies, states)
            drive = readout(x, pooled=layer == len(self.readouts) - 1)
        return drive

    def suits_bfloat16(self, attacked: bool) -> bool:
        """In bfloat16 its input gradient is another one, so an adversary would be weaker."""
        return not attacked

    def passes(self, shape: Sequence[int]) -> tuple[int, int, int]:
        """The FLOPs of its plain equations, from the shapes of its weights."""
        (_, height, width), steps, kept = shape, arguments_of(self)["steps"], self.gradient_steps
        stem, first_coupling = (products(part) * height * width for part in (self.stem, self.oscillators[0]))
        forward, cut = stem + products(self.head), 0
        for layer, (oscillators, readout) in enumerate(zip(self.oscillators, self.readouts, strict=True)):
            if layer in (1, 2):
                height, width = -(-height // 2), -(-width // 2)
            coupling, transition = products(oscillators), products(self.transitions[layer - 1]) if layer else 0
            forward += (2 * transition + steps * coupling + products(readout)) * height * width  # of state and drive
            if kept:
                cut += (2 * transition + (2 * max(steps - kept, 0) + 1) * coupling) * height * width
        # The random state needs no gradient, and in training neither does the image.
        return forward, 2 * forward - first_coupling, 3 * forward - (cut or first_coupling) - stem

    def other_gradients(self) -> Mapping[str, AbstractContextManager[None]]:
        """Offers the audit gradients through each layer's last steps alone. Earlier steps add mostly noise."""
        return {"last step": self._through_last(1), "last 2 steps": self._through_last(2)}

    @contextmanager
    def _through_last(self, steps: int) -> Iterator[None]:
        earlier, self._attack_steps = self._attack_steps, steps
        try:
            yield
        finally:
            self._attack_steps = earlier

    def _draw(self, like: Tensor) -> Tensor:
        batch, channels, height, width = like.shape
        if self.stored_state is None:
            return memory.empty((batch, height, width, channels), self.stem.weight).normal_().permute(0, 3, 1, 2)
        tiled = self.stored_state.tile(math.ceil(height / _STORED_STATE_SIZE), math.ceil(width / _STORED_STATE_SIZE))
        return tiled[:, :height, :width].expand_as(like)
