"""What every purifier is: a function from images to images that needs nothing of the classifier behind it."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from neurobust.errors import InputError

_POINTS_ON_A_LINE = 21


class Trace(NamedTuple):
    """A purification, moment by moment.

    Attributes:
        times: (moments,). The image is released at time 0, so it is clamped at those before.
        images: (moments, B, C, H, W).
        energies: (moments, B), if the purifier has an energy.
    """

    times: Tensor
    images: Tensor
    energies: Tensor | None


class Purifier(nn.Module):
    """Base of all purifiers. Write one with `@recorded` on its `__init__`, and a `purify` method.

    Attributes:
        classifies: Whether calling it gives one score for each class.
    """

    classifies: ClassVar[bool] = False

    def purify(self, images: Tensor) -> Tensor:
        """NCHW images in [0, 1], cleaned."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        raise InputError(f"A {type(self).__name__} classifies nothing. Call its purify method.")

    def energy(self, images: Tensor) -> Tensor | None:
        """How badly each image is predicted, if that has a closed form."""
        return None

    def set_gradients(self, images: Tensor, labels: Tensor, logits_of: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """Sets `.grad` of the trainable weights for one step, and returns curves to log: one value an image in each.

        It lowers the energy, if there is one, plus the cross-entropy of the classifier behind the purifier.
        """
        terms = {} if (energy := self.energy(images)) is None else {"energy": energy}
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        if not weights or isinstance(self, FittedPurifier):
            return terms
        terms["loss"] = F.cross_entropy(logits_of(images).float(), labels, reduction="none")
        total = torch.stack([term.mean() for term in terms.values()]).sum()
        gradients = torch.autograd.grad(total, weights, allow_unused=True) if total.requires_grad else ()
        if all(gradient is None for gradient in gradients):
            raise InputError(f"No gradient reaches the weights of {type(self).__name__}. Override its set_gradients.")
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        return terms

    @torch.no_grad()
    def trace(self, images: Tensor) -> Trace:
        """A purifier with no dynamics gets the straight line to its output, from time 0 to 1."""
        times = torch.linspace(0, 1, _POINTS_ON_A_LINE).to(images)
        path = images.lerp(self.purify(images).to(images), times.view(-1, 1, 1, 1, 1))
        energies = self.energy(path.flatten(0, 1))
        return Trace(times, path, None if energies is None else energies.view(len(times), -1))

    def check(self, images: Tensor, *shape: int) -> None:
        """Refuses anything but a batch of float images whose shape starts with `shape`."""
        if images.ndim != 4 or images.shape[1 : 1 + len(shape)] != shape or not images.is_floating_point():
            wanted = ", ".join([*map(str, shape), *("channels", "height", "width")[len(shape) :]])
            raise InputError(
                f"This {type(self).__name__} takes batches of float images of shape ({wanted}), "
                f"not {images.dtype} of shape {tuple(images.shape)}."
            )


class FittedPurifier(Purifier):
    """A purifier whose weights are computed from all the training images at once, and not by steps."""

    fitted: Tensor
    _known_fitted = False  # on the host, which would wait for a GPU to read `fitted`

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("fitted", torch.tensor(False))
        self.register_load_state_dict_post_hook(FittedPurifier._read_fitted)

    def fit(self, images: Tensor, labels: Tensor) -> None:
        """Sets the weights, and `fitted`. The images may be uint8, and on any device."""
        raise NotImplementedError

    def require_fitted(self) -> None:
        if not self._known_fitted:
            self._read_fitted()
        if not self._known_fitted:
            raise InputError(f"This {type(self).__name__} has no weights yet. Fit it first.")

    def _read_fitted(self, *_: object) -> None:
        self._known_fitted = bool(self.fitted)
