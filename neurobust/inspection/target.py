"""The model under attack: batched, repeated over draws, and counted."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from neurobust.errors import InputError
from neurobust.inspection.hints import Hints, gather
from neurobust.runtime.seeds import seeded

Loss = Callable[[Tensor, Tensor], Tensor]  # of a chunk's logits, and the index of each one's image


def _first_logits(model: nn.Module, images: Tensor) -> Tensor:
    try:
        with torch.no_grad():
            logits = model(images.clone())
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise InputError(f"The model fails on images of shape {tuple(images.shape)} (NCHW): {error}") from error
    if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != len(images) or logits.shape[1] < 2:
        given = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise InputError(f"The model must give logits of shape (images, classes), 2 classes or more, not {given}.")
    if not logits.isfinite().all():
        raise InputError("The model gives NaN or infinite logits on clean images.")
    return logits


@dataclass(frozen=True)
class Target:
    """A function from images to logits.

    Attributes:
        model: The module, for attacks that look inside it.
        function: What is called: the model itself, or a stand-in built from it.
        batch_size: The most images in one call, draws included.
        random: Whether two calls on one image can differ.
        passes: Images that have gone `forward` and `backward`.
    """

    model: nn.Module
    function: Callable[[Tensor], Tensor]
    batch_size: int
    num_classes: int
    random: bool
    passes: Counter[str]
    hints: Hints

    @classmethod
    def of(cls, model: nn.Module, images: Tensor, batch_size: int) -> "Target":
        """Tries the model on a few images, to see that it keeps the contract and whether it is random."""
        sample = images[: min(batch_size, 16)]
        first, random, passes = _first_logits(model, sample), False, Counter(forward=len(sample))
        while not random and passes["forward"] < len(sample) + 32:
            random = not torch.equal(first, _first_logits(model, sample))
            passes["forward"] += len(sample)

        def function(batch: Tensor) -> Tensor:
            return model(batch.clone())  # a model that normalises in place would change the images, or fail on a leaf

        with seeded(0, images.device):
            hints = gather(model, function, sample, first)
        return cls(model, function, batch_size, first.shape[1], random, passes, hints)

    def with_hint(self, name: str | None) -> "Target":
        """That objective or other gradient in the place of the logits. None leaves the target as it is."""
        named = self.hints.objectives | self.hints.gradients
        if name is not None and name not in named:
            raise InputError(f"The model offers no objective {name!r}. It has: {list(named)}.")
        return self if name is None else replace(self, function=lambda images: named[name](images.clone()))

    def __call__(self, images: Tensor) -> Tensor:
        logits = self.function(images).float()
        count = len(images)
        self.passes["forward"] += count
        if logits.requires_grad:
            logits.register_hook(lambda _: self.passes.update(backward=count))
        return logits

    def draws(self, wanted: int) -> int:
        """Repeating a deterministic model would only repeat its answer."""
        return wanted if self.random else 1

    @torch.no_grad()
    def logits(self, images: Tensor, draws: int = 1) -> Tensor:
        """(draws, images, classes)."""
        chunks = [self(images[index]) for index in self._chunks(images, draws)]
        return torch.cat(chunks).unflatten(0, (-1, len(images)))

    def gradient(self, images: Tensor, loss: Loss, draws: int = 1) -> tuple[Tensor, Tensor]:
        """The logits of every draw, and the gradient of the loss averaged over them: zero if none flows."""
        chunks, gradients = [], []
        for index in self._chunks(images, draws):
            inputs = images[index].requires_grad_()
            logits = self(inputs)
            chunks.append(logits.detach())
            if logits.requires_grad:
                (gradient,) = torch.autograd.grad(loss(logits, index).sum(), inputs, materialize_grads=True)
            else:
                gradient = torch.zeros_like(inputs)
            gradients.append(gradient)
        logits, each = (torch.cat(parts).unflatten(0, (-1, len(images))) for parts in (chunks, gradients))
        return logits, each.mean(0)

    def _chunks(self, images: Tensor, draws: int) -> Iterator[Tensor]:
        yield from torch.arange(len(images), device=images.device).repeat(self.draws(draws)).split(self.batch_size)
