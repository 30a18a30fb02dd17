"""Small pictures that a record can hold as text."""

import base64
import io

from PIL import Image
from torch import Tensor

_LARGEST_SIDE = 128


def as_png(image: Tensor) -> str:
    """A (C, H, W) image in [0, 1] as a base64 PNG: RGB if it has three channels, and otherwise their mean."""
    pixels = image.permute(1, 2, 0) if len(image) == 3 else image.mean(0)
    picture, file = Image.fromarray((255 * pixels).round().byte().numpy()), io.BytesIO()
    picture.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE))
    picture.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
