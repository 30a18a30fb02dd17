"""What every attack is: settings, and a rule that turns a batch of images into candidates."""

from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from neurobust.attacks.context import Array, Context, attacking
from neurobust.attacks.target import Target
from neurobust.attacks.threat import Threat
from neurobust.errors import InputError

Access = Literal["white-box", "transfer", "black-box", "noise"]


class Claimed(NamedTuple):
    """Candidates, with another library's own verdict on which images withstood them."""

    images: Tensor
    robust: Tensor


class Attack:
    """Base of all attacks. Write one as a frozen dataclass with a `perturb` method.

    Attributes:
        access: What the attack uses of the model. Masking checks compare white-box attacks with the others.
    """

    access: ClassVar[Access] = "white-box"

    def prepare(self, context: Context) -> "Attack":
        """Does any work that all batches share, and returns the attack that then perturbs them."""
        return self

    def perturb(self, target: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor | Claimed:
        """One candidate for each image. The caller enforces the budget and judges success."""
        raise NotImplementedError

    def candidates(self, context: Context, indices: Tensor) -> tuple[Tensor, Tensor | None]:
        """The result of `perturb`, inside the budget and [0, 1] whatever it returned, and any claim made for it."""
        images, labels = context.take(indices)
        if context.threat.eps == 0:
            return images, None
        result = self.perturb(context.target, images.clone(), labels.clone(), context.threat)
        found, claim = result if isinstance(result, Claimed) else (result, None)
        if found.shape != images.shape:
            raise InputError(f"{type(self).__name__} returned shape {tuple(found.shape)} for {tuple(images.shape)}.")
        found = found.detach().to(images)
        return context.threat.project(torch.where(found.isnan(), images, found), images), claim

    def __call__(
        self,
        model: nn.Module,
        images: Array,
        labels: Array,
        *,
        norm: str = "linf",
        eps: float | str | None = None,
        seed: int = 0,
        unlabelled: Array | None = None,
    ) -> Tensor:
        """The attacked images alone, on the device that `images` came from. `neurobust.evaluate` also scores them."""
        with attacking(model, images, labels, Threat.parse(norm, eps), seed, unlabelled) as context:
            ready, batches = self.prepare(context), context.batches(torch.arange(len(images)))
            parts = context.work.map("attack", lambda batch: ready.candidates(context, batch)[0].cpu(), batches)
        return torch.cat(parts).to(images.device if isinstance(images, Tensor) else "cpu")
