"""How images are stored, and how large they may be."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from neurobust.errors import InputError

MAX_SIDE = 1024
MAX_IMAGES = 10_000_000  # in one split or evaluation
MAX_BYTES = 2**34  # of those images


def as_float(images: Tensor) -> Tensor:
    """Stored pixels as floats in [0, 1]."""
    return images / 255 if images.dtype == torch.uint8 else images.float()


def check_limits(source: object, shape: Sequence[int], itemsize: int = 1) -> None:
    """Refuses too many or too large images from their NCHW shape alone, so before they are read."""
    count, *each = shape
    if max(each[1:]) > MAX_SIDE:
        passed = f"{MAX_SIDE} pixels a side"
    elif count > MAX_IMAGES:
        passed = f"{MAX_IMAGES:,} images"
    elif math.prod(shape) * itemsize > MAX_BYTES:
        passed = f"{MAX_BYTES // 2**30} GiB"
    else:
        return
    raise InputError(f"{source}: {count:,} images of {' x '.join(map(str, each))} pass the limit of {passed}.")
