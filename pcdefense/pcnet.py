"""PCnet: its weights, its local learning rule, and purification."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from neurobust.runtime.caching import WeightCache
from neurobust.runtime.settings import at_least, recorded
from pcdefense import dynamics
from pcdefense.base import Purifier, Trace
from pcdefense.dynamics import Chain, Phase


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
        self._cache = WeightCache[Chain]()

    @property
    def chain(self) -> Chain:
        """The weights as the solver needs them. It is kept until they change."""
        return self._cache.get(list(self.parameters()), lambda: self._chain(Tensor.clone))

    @torch.no_grad()
    def set_local_gradients(self, images: Tensor, labels: Tensor) -> Tensor:
        """Clamps both ends, then sets each weight's `.grad` from the two nodes it joins (equations 5 to 7).

        dM_i = e_i (x) tanh v_{i+1},  dW_i = tanh v_{i+1} (x) e_i,  db_i = e_i

        Returns:
            The energy of each image.
        """
        with torch.autocast(images.device.type, enabled=False):
            chain, pixels = self._chain(Tensor.detach), self._flatten(images)
            phase = Phase(*dynamics.divide(self.training_time, min(0.2, 1.4 / chain.stiffness**0.5)), free_label=False)
            state = dynamics.run(chain, chain.at_rest(pixels, F.one_hot(labels, self.num_classes).to(pixels)), phase)
            errors = chain.errors(state)
            for i, (error, above) in enumerate(zip(errors, chain.layers(state.values)[1:], strict=True)):
                gradient = -error.T @ above.tanh() / len(images)
                self.prediction[i].grad = gradient
                self.correction[i].grad = gradient.T.clone(memory_format=torch.contiguous_format)
                self.bias[i].grad = -error.mean(0)
        return dynamics.energy(errors)

    def set_gradients(self, images: Tensor, labels: Tensor, logits_of: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        return {"energy": self.set_local_gradients(images, labels)}

    def forward(self, images: Tensor) -> Tensor:
        """The top layer after the image has been clamped for `clamp_time`."""
        with torch.autocast(images.device.type, enabled=False):
            chain = self.chain
            state = dynamics.run(chain, chain.at_rest(self._flatten(images)), self._phases(chain)[0])
            return chain.layers(state.values)[-1].contiguous()

    def purify(self, images: Tensor) -> Tensor:
        """Clamps the image, releases it, and clips what it has become to [0, 1]. Differentiable in the image."""
        with torch.autocast(images.device.type, enabled=False):
            chain = self.chain
            state = chain.at_rest(self._flatten(images))
            for phase in self._phases(chain):
                state = dynamics.run(chain, state, phase)
            return self._unflatten(chain.pixels(state))

    @torch.no_grad()
    def trace(self, images: Tensor) -> Trace:
        """The image and the energy at the start, and after each step of `purify`."""
        with torch.autocast(images.device.type, enabled=False):
            chain = self.chain
            state, moments = chain.at_rest(self._flatten(images)), []
            steps = [phase._replace(steps=1) for phase in self._phases(chain) for _ in range(phase.steps)]
            for step in (Phase(0, 0.0), *steps):
                state = dynamics.run(chain, state, step)
                moments.append((self._unflatten(chain.pixels(state)), dynamics.energy(chain.errors(state))))
        times = torch.tensor([-self.clamp_time, *(step.h for step in steps)], dtype=torch.float64).cumsum(0)
        times[times.abs() < 1e-9] = 0
        return Trace(times.to(images), *map(torch.stack, zip(*moments, strict=True)))

    def _flatten(self, images: Tensor) -> Tensor:
        self.check(images, *self.image_shape)
        pixels = images.flatten(1).to(self.bias[0].dtype)
        return 2 * pixels - 1 if self.centre else pixels

    def _unflatten(self, pixels: Tensor) -> Tensor:
        return ((pixels + 1) / 2 if self.centre else pixels).clamp(0, 1).reshape(-1, *self.image_shape)

    def _phases(self, chain: Chain) -> tuple[Phase, Phase]:
        longest_step = min(0.4, 1.5 / chain.stiffness**0.5)
        clamp, release = (dynamics.divide(time, longest_step) for time in (self.clamp_time, self.release_time))
        return Phase(*clamp), Phase(*release, free_image=True)

    def _chain(self, take: Callable[[Tensor], Tensor]) -> Chain:
        return Chain(*([take(weight) for weight in part] for part in (self.prediction, self.correction, self.bias)))
