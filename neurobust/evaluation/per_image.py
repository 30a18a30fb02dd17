"""What a report says of single images. Their pixels are read a batch at a time."""

import hashlib
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from PIL.Image import Resampling
from torch import Tensor

from neurobust.data.store import pieces
from neurobust.evaluation.worst_case import WorstCase
from neurobust.inspection.context import Context
from neurobust.report import record
from neurobust.report.charts import as_png

_GALLERY_SIZE = 10


def digest_of(context: Context) -> str:
    """Of the clean images and their labels."""
    digest = hashlib.sha256(str([tuple(context.images.shape), context.labels.tolist()]).encode())
    for piece in pieces(context.images):
        digest.update(piece.contiguous().numpy().data)
    return digest.hexdigest()[:20]


def distances_of(state: WorstCase) -> Tensor:
    """The size of each image's change."""
    context, distances = state.context, []
    for batch in context.batches(torch.arange(len(context.labels))):
        clean = context.images[batch]
        # As numbers, since small tensors that are kept between large ones that are freed fragment the heap.
        distances += context.threat.norm.size((state.images[batch] - clean).to(context.work.device)).flatten().tolist()
    return torch.tensor(distances)


def _finite(values: Tensor) -> list[float | None]:
    return [value if math.isfinite(value) else None for value in values.tolist()]


def columns(state: WorstCase, indices: list[int], sources: list[str | None], distances: Tensor) -> record.PerImage:
    return record.PerImage(
        index=indices,
        source=sources,
        label=state.context.labels.tolist(),
        clean_prediction=state.clean_predictions.mode(1).values.tolist(),
        adversarial_prediction=state.predictions.mode(1).values.tolist(),
        correct=state.correct.tolist(),
        margin=_finite(state.margins.mean(1)),
        distance=_finite(distances),
        attack=state.found_by,
    )


def least_change(least: Tensor) -> record.LeastChange:
    median = float(np.median([math.inf if size is None else size for size in _finite(least)]))
    return record.LeastChange(median=median if math.isfinite(median) else None)


def gallery(state: WorstCase, rows: record.PerImage, names: Sequence[str]) -> Iterator[record.Example]:
    """The first images that the attacks turned from right to wrong, or to their target, then the first others."""
    labels, before, after = map(torch.tensor, (rows.label, rows.clean_prediction, rows.adversarial_prediction))
    turned = (before == labels) & (after != labels if rows.target is None else after == torch.tensor(rows.target))
    classes = {"label": labels, "clean_class": before, "attacked_class": after}
    for one in torch.argsort(~turned, stable=True)[: _GALLERY_SIZE if state.outcomes else 0, None]:
        clean, attacked = state.context.images[one], state.images[one]
        change = attacked - clean
        scale = 0.5 / max(float(change.abs().max()), 1e-12)
        yield record.Example(
            index=rows.index[one],
            source=rows.source[one],
            size=float(state.context.threat.norm.size(change.to(state.context.work.device))),
            scale=scale if change.any() else None,
            clean=as_png(clean[0]),
            attacked=as_png(attacked[0]),
            difference=as_png(0.5 + scale * change[0], Resampling.NEAREST),  # smoothing would lower its contrast
            **{key: names[int(each[one])] if each[one] >= 0 else "NaN" for key, each in classes.items()},
        )
