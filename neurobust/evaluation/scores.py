"""Classes on the scoring draws. They are worked out when first asked for, so that no attack waits for them."""

import torch
from torch import Tensor

from neurobust.data.store import Images
from neurobust.evaluation import judging
from neurobust.inspection.context import Context


class Scores:
    """Those of one candidate for each image.

    Attributes:
        classes: (images, draws).
        known: The images whose row is filled in.
    """

    def __init__(self, images: int, draws: int) -> None:
        self.classes = torch.zeros(images, draws, dtype=torch.int64)
        self.known = torch.zeros(images, dtype=torch.bool)

    def set(self, rows: Tensor, classes: Tensor | None) -> None:
        """None forgets these rows."""
        self.known[rows] = classes is not None
        if classes is not None:
            self.classes[rows, : classes.shape[1]] = classes

    def complete(self, context: Context, name: str, images: Images, draws: int, settled: Tensor) -> Tensor:
        """Scores the images that are not yet known, and returns the first so many draws of all."""
        if batches := context.batches(torch.where(~self.known)[0]):

            def score(batch: Tensor) -> Tensor:
                return judging.score(context, images[batch], batch, draws, settled[batch])

            for batch, classes in zip(batches, context.work.stream(name, score, batches), strict=True):
                self.set(batch, classes)
        return self.classes[:, :draws]

    def passes_left(self, draws: int, settled: Tensor) -> int:
        """What `complete` would cost."""
        return int(torch.where(settled, judging.few_of(draws), draws)[~self.known].sum())
