"""The model under attack: batched, repeated over draws, and counted."""

from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn

from neurobust.errors import InputError
from neurobust.inspection.annealing import Annealing
from neurobust.inspection.habits import Habits, study
from neurobust.inspection.hints import Hints
from neurobust.inspection.trace import Trace
from neurobust.runtime.devices import bfloat16_where_fast

Loss = Callable[[Tensor, Tensor], Tensor]  # of a chunk's logits, and the index of each one's image
_SAMPLE = 5


@dataclass(frozen=True)
class Target:
    """The model as an attack sees it: a function from images to logits, which batches and counts its passes.

    Attributes:
        model: The module, for attacks that look inside it.
        function: What is called: the model itself, or a stand-in built from it.
        batch_size: The most images in one call, draws included.
        random: Whether two calls on one image can differ.
        passes: Images that have gone `forward` and `backward`.
        differentiable: Whether `function` can take an input that requires a gradient.
        annealing: The temperatures of its backward pass, if that is annealed.
        bfloat16: Whether it runs under autocast, which only a search may do.
        company: If answers depend on the batch, the batch that each call is made in, with its images in their places.
    """

    model: nn.Module
    function: Callable[[Tensor], Tensor]
    batch_size: int
    num_classes: int
    random: bool
    passes: Counter[str]
    hints: Hints
    trace: Trace
    habits: Habits
    differentiable: bool
    annealing: Annealing | None = None
    company: Tensor | None = None
    bfloat16: bool = False
    _halvings: list[int] = field(default_factory=lambda: [0])  # of the batch, after running out of memory

    @classmethod
    def of(
        cls, model: nn.Module, images: Tensor, batch_size: int, labels: Tensor | None = None, lasting: bool = False
    ) -> "Target":
        """Tries the model on a few images, to learn how it must be called and what it does.

        Args:
            labels: Theirs, and perhaps more. They show which of several outputs is the logits.
            lasting: The model will be trained meanwhile, so its state is never put back to the present one.
        """
        passes = Counter[str]()
        function, classes, hints, trace, habits = study(
            model, images[: min(batch_size, _SAMPLE)], labels, batch_size > 1, passes, lasting
        )
        return cls(
            model, function, batch_size, classes, habits.random, passes, hints, trace, habits, habits.differentiable
        )

    def with_hint(self, name: str | None) -> "Target":
        """That objective or other gradient in the place of the logits. None leaves the target as it is."""
        named = self.hints.objectives | self.hints.gradients
        if name is not None and name not in named:
            raise InputError(f"The model offers no objective {name!r}. It has: {list(named)}.")
        return self if name is None else replace(self, function=named[name], differentiable=True)

    def __call__(self, images: Tensor) -> Tensor:
        if self.company is None:
            return self._counted(images)
        places = torch.cdist(images.detach().flatten(1), self.company.flatten(1)).argmin(1)
        turns = (places[:, None] == places).tril(-1).sum(1)  # two candidates for one image need two calls
        logits = images.new_zeros(len(images), self.num_classes)
        for turn in turns.unique():
            (rows,) = torch.where(turns == turn)
            batch = self.company.index_put((places[rows],), images[rows])
            logits = logits.index_put((rows,), self._counted(batch)[places[rows]])
        return logits

    def _counted(self, images: Tensor) -> Tensor:
        # A deterministic model is scored exactly as its user calls it. A random one's draws swamp any rounding.
        if self.habits.channels_last and (images.requires_grad or self.random):
            images = images.contiguous(memory_format=torch.channels_last)
        with bfloat16_where_fast(images.device) if self.bfloat16 else nullcontext():
            logits, count = self.function(images if self.differentiable else images.detach()).float(), len(images)
        self.passes["forward"] += count
        if not (self.differentiable and images.requires_grad):
            return logits.detach()
        if logits.requires_grad:
            logits.register_hook(lambda _: self.passes.update(backward=count))
        return logits

    def draws(self, wanted: int) -> int:
        """Repeating a deterministic model would only repeat its answer."""
        return wanted if self.random else 1

    @torch.no_grad()
    def logits(self, images: Tensor, draws: int = 1) -> Tensor:
        """The model's logits, in the shape (draws, images, classes)."""
        return torch.cat(self.in_chunks(lambda index: self(images[index]), images, draws)).unflatten(
            0, (-1, len(images))
        )

    def gradient(self, images: Tensor, loss: Loss, draws: int = 1) -> tuple[Tensor, Tensor]:
        """The logits of every draw, and the gradient of the loss averaged over them: zero if none flows."""
        total = torch.zeros_like(images)

        def run(index: Tensor) -> Tensor:
            inputs = images[index].requires_grad_()
            if (logits := self(inputs)).requires_grad:
                gradient = self.habits.gradient(loss(logits, index).sum(), inputs)
                total.index_put_((index,), gradient, accumulate=self.draws(draws) > 1)
            return logits.detach()

        logits = torch.cat(self.in_chunks(run, images, draws)).unflatten(0, (-1, len(images)))
        return logits, total.div_(len(logits))

    def in_chunks[T](self, run: Callable[[Tensor], T], images: Tensor, draws: int) -> list[T]:
        """Runs on the indices of the images, once for each draw. It halves the batch if memory runs out.

        Draws of one image share a call only if the model draws for each image on its own.
        """
        indices = torch.arange(len(images), device=images.device)
        apart = self.habits.shared_draws or self.habits.batch_dependent
        results = []
        for left in [indices] * self.draws(draws) if apart else [indices.repeat(self.draws(draws))]:
            while len(left):
                size = max(self.batch_size >> self._halvings[0], 1)
                try:
                    results.append(run(left[:size]))
                    left = left[size:]
                except RuntimeError as error:
                    lacks_memory = isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)
                    if not lacks_memory or size == 1 or self.habits.batch_dependent:
                        raise
                    self._halvings[0] += 1
        return results
