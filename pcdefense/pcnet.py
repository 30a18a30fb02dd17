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
from pcdefense.base import Purifier, Trace
from pcdefense.dynamics import Chain, Phase, State


class _Solver(NamedTuple):
    """The chain on the coordinates z = Q^T (x - b_0), where M_0 = Q R, and its stiffness."""

    basis: Tensor
    chain: Chain
    stiffness: float


class PCnet(Purifier):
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

    classifies = True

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
        self._cache = WeightCache[_Solver]()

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
            (basis, chain, stiffness), pixels = self._reduce(), self._flatten(images) - self.bias[0]
            phase = Phase(*dynamics.divide(self.training_time, min(0.2, 1.4 / stiffness**0.5)), free_label=False)
            start = chain.at_rest(pixels @ basis, F.one_hot(labels, self.num_classes).to(pixels))
            state = dynamics.run(chain, start, phase)
            values, errors, (risen, _) = chain.layers(state.values), chain.layers(state.errors), _outside([phase])
            errors[0] = risen * pixels + (errors[0] - risen * values[0]) @ basis.T
            for i, (error, above) in enumerate(zip(errors, values[1:], strict=True)):
                gradient = -error.T @ above.tanh() / len(images)
                self.prediction[i].grad = gradient
                self.correction[i].grad = gradient.T.clone(memory_format=torch.contiguous_format)
                self.bias[i].grad = -error.mean(0)
        return dynamics.energy(torch.cat(errors, 1).T)

    def forward(self, images: Tensor) -> Tensor:
        """The top layer after the image has been clamped for `clamp_time`."""
        with torch.autocast(images.device.type, enabled=False):
            solver = self._solver()
            return solver.chain.layers(self._clamp(solver, self._flatten(images)).values)[-1].contiguous()

    def purify(self, images: Tensor) -> Tensor:
        """Clamps the image, releases it, and clips what it has become to [0, 1]. Differentiable in the image."""
        with torch.autocast(images.device.type, enabled=False):
            pixels, bias, solver = self._flatten(images), self.bias[0].detach(), self._solver()
            phases, clamped = self._phases(solver), self._clamp(solver, pixels)
            released = dynamics.run(solver.chain, clamped, phases[1])
            start, end = (solver.chain.layers(state.values)[0] for state in (clamped, released))
            _, shrink = _outside(phases)
            return self._unflatten(bias + shrink * (pixels - bias) + (end - shrink * start) @ solver.basis.T)

    @torch.no_grad()
    def trace(self, images: Tensor) -> Trace:
        """The image and the energy after each step of `purify`, here run on all the pixels."""
        with torch.autocast(images.device.type, enabled=False):
            chain = self.chain
            state, moments = chain.at_rest(self._flatten(images)), []
            steps = [phase._replace(steps=1) for phase in self._phases(self._solver()) for _ in range(phase.steps)]
            for step in (Phase(0, 0.0), *steps):
                state = dynamics.run(chain, state, step)
                moments.append((self._unflatten(chain.layers(state.values)[0]), dynamics.energy(state.errors)))
        times = torch.tensor([-self.clamp_time, *(step.h for step in steps)], dtype=torch.float64).cumsum(0)
        return Trace(times.round(decimals=9).to(images), *map(torch.stack, zip(*moments, strict=True)))

    def _flatten(self, images: Tensor) -> Tensor:
        self.check(images, *self.image_shape)
        pixels = images.flatten(1).to(self.bias[0].dtype)
        return 2 * pixels - 1 if self.centre else pixels

    def _unflatten(self, pixels: Tensor) -> Tensor:
        return ((pixels + 1) / 2 if self.centre else pixels).clamp(0, 1).reshape(-1, *self.image_shape)

    def _phases(self, solver: _Solver) -> tuple[Phase, Phase]:
        longest_step = min(0.4, 1.5 / solver.stiffness**0.5)
        clamp, release = (dynamics.divide(time, longest_step) for time in (self.clamp_time, self.release_time))
        return Phase(*clamp), Phase(*release, free_image=True)

    def _clamp(self, solver: _Solver, pixels: Tensor) -> State:
        start = solver.chain.at_rest((pixels - self.bias[0].detach()) @ solver.basis)
        return dynamics.run(solver.chain, start, self._phases(solver)[0])

    def _solver(self) -> _Solver:
        return self._cache.get(list(self.parameters()), self._reduce)

    def _reduce(self) -> _Solver:
        """Exact while W_0 = M_0^T: the layers above then see nothing of the image outside the span of M_0."""
        parts = self.prediction, self.correction, self.bias
        prediction, correction, bias = ([weight.clone() for weight in part] for part in parts)
        if not all(weight.isfinite().all() for weight in prediction):
            raise InputError("This PCnet's weights are not finite: its training diverged. Lower the learning rate.")
        if not torch.allclose(correction[0], prediction[0].T, atol=1e-4):
            raise InputError("This PCnet's first correction weights are not its prediction weights transposed.")
        basis, triangle = torch.linalg.qr(prediction[0])
        prediction[0] = triangle.contiguous()
        correction[0], bias[0] = prediction[0].T.contiguous(), bias[0].new_zeros(basis.shape[1])
        chain = Chain(prediction, correction, bias)
        return _Solver(basis, chain, dynamics.stiffness(chain))


def _outside(phases: Sequence[Phase]) -> tuple[float, float]:
    """Outside the span of M_0 nothing predicts the image, so its error and its value only scale, by these factors."""
    error, value = 0.0, 1.0
    for phase in phases:
        for _ in range(phase.steps):
            error += phase.h * (value - error)
            value -= phase.h * error * phase.free_image
    return error, value
