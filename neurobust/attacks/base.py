"""What every attack is: settings, and a rule that turns a batch of images into candidates."""

from typing import ClassVar, Literal, NamedTuple

import torch
from torch import Tensor

from neurobust.errors import InputError
from neurobust.inspection.context import Array, Context, attacking
from neurobust.inspection.frozen import Model
from neurobust.inspection.target import Target
from neurobust.threats import L2, Linf, Norm, Threat

Access = Literal["white-box", "transfer", "black-box", "noise"]


class Claimed(NamedTuple):
    """Candidates, with another library's own verdict on which images withstood them."""

    images: Tensor
    robust: Tensor


class Found(NamedTuple):
    """Candidates inside the budget.

    Attributes:
        claim: Another library's verdict on which images withstood them.
        leads: For each class in the context's `aims`, its lead over the true class at the best point tried.
    """

    images: Tensor
    claim: Tensor | None = None
    leads: Tensor | None = None


class Attack:
    """Base of all attacks. Write one as a frozen dataclass with a `perturb` method.

    Attributes:
        access: What the attack uses of the model. Masking checks compare white-box attacks with the others.
        norms: The norms that it supports. `(Norm,)` is all, for an attack that needs only the threat's own methods.
        takes_targets: Whether it can aim at given classes. It can if it reads its labels only through `losses`.
    """

    access: ClassVar[Access] = "white-box"
    norms: ClassVar[tuple[type[Norm], ...]] = (Linf, L2)
    takes_targets: ClassVar[bool] = False

    def check(self, threat: Threat) -> None:
        """Refuses a threat that the attack was not written for."""
        if not isinstance(threat.norm, self.norms):
            names = " and ".join(norm.__name__ for norm in self.norms)
            raise InputError(f"{type(self).__name__} supports the norms {names}, not {type(threat.norm).__name__}.")
        if threat.targeted and not self.takes_targets:
            raise InputError(f"{type(self).__name__} cannot aim at given targets. The audit, PGD and Square can.")

    def prepare(self, context: Context) -> "Attack":
        """Does any work that all batches share, and returns the attack that then perturbs them."""
        return self

    def perturb(self, target: Target, images: Tensor, labels: Tensor, threat: Threat) -> Tensor | Claimed:
        """One candidate for each image. The caller enforces the budget and judges success."""
        raise NotImplementedError

    def candidates(self, context: Context, indices: Tensor) -> Found:
        """The result of `perturb`, inside the budget and [0, 1] whatever it returned, and any claim made for it."""
        target, threat = context.target_for(indices), context.threat
        if threat.eps == 0:
            return Found(context.take(indices)[0])
        parts, claims = [], []
        for images, labels in map(context.take, indices.split(target.batch_size)):
            result = self.perturb(target, images.clone(), labels.clone(), threat)
            found, claim = result if isinstance(result, Claimed) else (result, None)
            if found.shape != images.shape:
                raise InputError(
                    f"{type(self).__name__} returned shape {tuple(found.shape)} for {tuple(images.shape)}."
                )
            parts.append(threat.enforce(found.detach().to(images), images))
            claims += [] if claim is None else [claim]
        return Found(torch.cat(parts), torch.cat(claims) if claims else None)

    def __call__(
        self,
        model: Model,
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
