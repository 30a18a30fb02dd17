"""How images are stored, and how large they may be."""

import torch
from torch import Tensor

MAX_SIDE = 1024
MAX_BYTES = 2**34  # of one split, as uint8


def as_float(images: Tensor) -> Tensor:
    """Stored pixels as floats in [0, 1]."""
    return images / 255 if images.dtype == torch.uint8 else images.float()
