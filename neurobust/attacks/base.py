"""What every attack is: settings, and a rule that turns a batch of images into candidates."""

from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from neurobust.errors import InputError
from neurobust.inspection.context import Array, Context, attacking
from neurobust.inspection.target import Target
from neurobust.threats import L2, Linf, Norm, Threat

Access = Literal["white-box", "transfer", "black-box", "noise"]


class Claimed(NamedTuple):
    """Candidates, with another library's own verdict on which images withstood them."""

    images: Tensor
    robust: Tensor


class Attack:
    """Base of all attacks. Write one as a frozen dataclass with a `perturb` method.

    Attributes:
        access: What the attack uses of the model. Masking checks compare white-box attacks with the others.
        norms: The norms that it supports. `(Norm,)` is all, for an attack that needs only the threat's own methods.
    """

    access: ClassVar[Access] = "white-box"
    norms: ClassVar[tuple[type[Norm], ...]] = (Linf, L2)

    def check(self, threat: Threat) -> None:
        """Refuses a threat that the attack was not written for."""
        if not isinstance(threat.norm, self.norms):
            names = " and ".join(norm.__name__ for norm in self.norms)
            raise InputError(f"{type(self).__name__} supports the norms {names}, not {type(threat.norm).__name__}.")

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
        return context.threat.enforce(found.detach().to(images), images), claim

    def __call__(
        self,
        model: nn.Module,
        images: Array,
        labels: Array,
        *,
        norm: Norm | str = "linf",
        eps: float | str | None = None,
        seed: int = 0,
        unlabelled: Array | None = None,
    ) -> Tensor:
        """The attacked images alone, on the device that `images` came from. `neurobust.evaluate` also scores them."""
        self.check(threat := Threat.parse(norm, eps))
        with attacking(model, images, labels, threat, seed, unlabelled) as context:
            ready, batches = self.prepare(context), context.batches(torch.arange(len(images)))
            parts = context.work.map("attack", lambda batch: ready.candidates(context, batch)[0].cpu(), batches)
        return torch.cat(parts).to(images.device if isinstance(images, Tensor) else "cpu")
