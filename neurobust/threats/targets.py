"""The classes that a targeted attack must reach."""

from typing import Any

import torch
from torch import Tensor

from neurobust.errors import InputError


def aimed_at(classes: Tensor) -> Tensor:
    """The negative labels by which attacks aim at these classes. Applied again, it gives the classes back."""
    return -1 - classes


def checked_targets(targets: Any, images: int, classes: int) -> Tensor:
    """One int64 class for each image on the CPU, from one for all or one each."""
    try:
        given = torch.as_tensor(targets).detach().cpu()
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"targets must be the numbers of classes, not {targets!r:.60}.") from error
    if given.dtype == torch.bool or given.shape not in ((), (images,)) or (given != given.long()).any():
        raise InputError(
            f"targets must be one whole number, or {images:,}, one for each image. "
            f"They are {given.dtype} of shape {tuple(given.shape)}."
        )
    if given.min() < 0 or given.max() >= classes:
        raise InputError(f"targets run from {given.min()} to {given.max()}, but the model has {classes} classes.")
    return given.long().expand(images).clone()
