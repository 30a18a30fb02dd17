"""PCnet: its weights, its local learning rule, and purification."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from neurobust.caching import WeightCache
from neurobust.errors import InputError
from neurobust.settings import at_least, recorded
from pcdefense import dynamics
from pcdefense.dynamics import Chain, State


class _Solver(NamedTuple):
    """The chain on the coordinates z = Q^T (x - b_0), where M_0 = Q R, and the longest step it can take."""

    basis: Tensor
    chain: Chain
    longest_step: float


class PCnet(nn.Module):
    """A predictive-coding chain from the label down to the image. Called, it classifies; `purify` cleans.

    Args:
        image_shape: Channels, height and width of an image.
        num_classes: Width of the top layer.
        hidden: Width of each layer between the image and the label, from the image up.
        centre: Map pixels to [-1, 1] inside.
        training_time: How long both ends are clamped before each weight update, in units of tau.
        clamp_time: How long the image is clamped, T1. The top layer then holds the class.
        release_time: How long the image is then left free, T2. Running on to equilibrium purifies worse.
    """

    @recorded
    def __init__(
        self,
        image_shape: Sequence[int] = (1, 28, 28),
        num_classes: int = 10,
        hidden: Sequence[int] = (128, 64, 32, 16),
        centre: bool = False,
        training_time: float = 10.0,
        clamp_time: float = 20.0,
        release_time: float = 20.0,
    ) -> None:
        super().__init__()
        at_least(1, hidden=min(hidden, default=1))
        at_least(0, training_time=training_time, clamp_time=clamp_time, release_time=release_time)
        self.image_shape, self.num_classes, self.centre = tuple(image_shape), num_classes, centre
        self.training_time, self.clamp_time, self.release_time = training_time, clamp_time, release_time
        sizes = [math.prod(image_shape), *hidden, num_classes]
        self.prediction = nn.ParameterList(torch.randn(below, above) / below**0.5 for below, above in pairwise(sizes))
        # Learning never changes W - M^T, and a PCnet with an independent W hardly learns.
        self.correction = nn.ParameterList(weight.detach().T.contiguous().clone() for weight in self.prediction)
        self.bias = nn.ParameterList(torch.zeros(size) for size in sizes[:-1])
        self._solver = WeightCache[_Solver]()

    @property
    def chain(self) -> Chain:
        return Chain(list(self.prediction), list(self.correction), list(self.bias))

    @torch.no_grad()
    def set_local_gradients(self, images: Tensor, labels: Tensor) -> Tensor:
        """Clamps both ends, then sets each weight's `.grad` from the two nodes it joins (equations 5 to 7).

        dM_i = e_i (x) tanh v_{i+1},  dW_i = tanh v_{i+1} (x) e_i,  db_i = e_i

        Returns:
            The energy of each image.
        """
        with torch.autocast(images.device.type, enabled=False):
            chain, pixels = self.chain, self._flatten(images)
            steps = dynamics.divide(self.training_time, min(0.2, 1.4 / dynamics.stiffness(chain) ** 0.5))
            start = dynamics.at_rest(chain, pixels, F.one_hot(labels, self.num_classes).to(pixels))
            state = dynamics.run(chain, start, *steps, free_image=False, free_label=False)
            for prediction, correction, bias, error, above in zip(*chain, state.errors, state.values[1:], strict=True):
                prediction.grad = -error.T @ above.tanh() / len(images)
                correction.grad = prediction.grad.T.clone(memory_format=torch.contiguous_format)
                bias.grad = -error.mean(0)
        return dynamics.energy(state)

    def forward(self, images: Tensor) -> Tensor:
        """The top layer after the image has been clamped for `clamp_time`."""
        with torch.autocast(images.device.type, enabled=False):
            return self._clamp(self._flatten(images))[1].values[-1]

    def purify(self, images: Tensor) -> Tensor:
        """Clamps the image, releases it, and clips what it has become to [0, 1]. Differentiable in the image."""
        with torch.autocast(images.device.type, enabled=False):
            pixels, bias = self._flatten(images), self.bias[0].detach()
            (basis, chain, longest_step), clamped = self._clamp(pixels)
            steps = dynamics.divide(self.release_time, longest_step)
            released = dynamics.run(chain, clamped, *steps, free_image=True, free_label=True)
            shrink = self._shrink(longest_step)
            pixels = bias + shrink * (pixels - bias) + (released.values[0] - shrink * clamped.values[0]) @ basis.T
        return ((pixels + 1) / 2 if self.centre else pixels).clamp(0, 1).view(images.shape)

    def _flatten(self, images: Tensor) -> Tensor:
        if images.shape[1:] != self.image_shape or not images.is_floating_point():
            raise InputError(
                f"This PCnet takes batches of float images of shape {self.image_shape}, "
                f"not {images.dtype} of shape {tuple(images.shape)}."
            )
        pixels = images.flatten(1).to(self.bias[0].dtype)
        return 2 * pixels - 1 if self.centre else pixels

    def _clamp(self, pixels: Tensor) -> tuple[_Solver, State]:
        solver = self._solver.get(list(self.parameters()), self._reduce)
        start = dynamics.at_rest(solver.chain, (pixels - self.bias[0].detach()) @ solver.basis)
        steps = dynamics.divide(self.clamp_time, solver.longest_step)
        return solver, dynamics.run(solver.chain, start, *steps, free_image=False, free_label=True)

    def _reduce(self) -> _Solver:
        """Exact while W_0 = M_0^T: the layers above then see nothing of the image outside the span of M_0."""
        prediction, correction, bias = ([weight.clone() for weight in part] for part in self.chain)
        if not torch.allclose(correction[0], prediction[0].T, atol=1e-4):
            raise InputError("This PCnet's first correction weights are not its prediction weights transposed.")
        longest_step = min(0.4, 1.5 / dynamics.stiffness(self.chain) ** 0.5)
        basis, prediction[0] = torch.linalg.qr(prediction[0])
        correction[0], bias[0] = prediction[0].T, bias[0].new_zeros(basis.shape[1])
        return _Solver(basis, Chain(prediction, correction, bias), longest_step)

    def _shrink(self, longest_step: float) -> float:
        """What is left of the part of the image outside that span: a lone value node with its error node."""
        error, value = 0.0, 1.0
        for time, free in ((self.clamp_time, False), (self.release_time, True)):
            count, h = dynamics.divide(time, longest_step)
            for _ in range(count):
                error += h * (value - error)
                value -= h * error * free
        return value
