"""JPEG with a smooth rounding, after Shin and Song (2017), for the gradient of a hand-written attack."""

import io
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from scipy.fft import dct
from torch import Tensor

_TO_YCBCR = [[0.299, 0.587, 0.114], [-0.168736, -0.331264, 0.5], [0.5, -0.418688, -0.081312]]


@cache
def _tables(quality: int) -> dict[int, list[int]]:
    file = io.BytesIO()
    Image.new("RGB", (8, 8)).save(file, format="JPEG", quality=quality)
    file.seek(0)
    return JpegImageFile(file).quantization


def _quantised(planes: Tensor, table: list[int], depth: float) -> Tensor:
    height, width = planes.shape[2:]
    basis, step = planes.new_tensor(dct(np.eye(8), axis=0, norm="ortho")), planes.new_tensor(table).view(8, 8) / 255
    blocks = F.pad(planes, (0, -width % 8, 0, -height % 8), mode="replicate").unfold(2, 8, 8).unfold(3, 8, 8)
    levels = basis @ blocks @ basis.T / step
    levels = levels - depth * torch.sin(2 * torch.pi * levels) / (2 * torch.pi)
    blocks = basis.T @ (levels * step) @ basis
    return blocks.transpose(3, 4).flatten(4).flatten(2, 3)[:, :, :height, :width]


def soft_jpeg(images: Tensor, quality: int, depth: float) -> Tensor:
    """Grey or RGB images after compression. A depth of 0 rounds nothing; at 1 each step is flat in its middle."""
    tables, centred = _tables(quality), images - 128 / 255
    if images.shape[1] == 1:
        return _quantised(centred, tables[0], depth) + 128 / 255
    colours = images.new_tensor(_TO_YCBCR)
    luma, chroma = torch.einsum("dc,nchw->ndhw", colours, centred).split([1, 2], 1)
    chroma = F.interpolate(_quantised(F.avg_pool2d(chroma, 2), tables[1], depth), scale_factor=2, mode="bilinear")
    planes = torch.cat([_quantised(luma, tables[0], depth), chroma], 1)
    return torch.einsum("cd,ndhw->nchw", colours.inverse(), planes) + 128 / 255
