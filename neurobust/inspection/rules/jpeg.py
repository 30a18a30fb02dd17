"""JPEG compression outside torch."""

import io
import math
from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile
from torch import Tensor

from neurobust.inspection.rewiring import Rewiring
from neurobust.inspection.rules.base import Rule
from neurobust.inspection.rules.staircase import staircase

_YCBCR = ((0.299, 0.587, 0.114), (-0.168736, -0.331264, 0.5), (0.5, -0.418688, -0.081312))
_FITTED_BLOCKS = 16  # of each image
_EXPLAINED = 0.75  # a codec is recognised if it leaves less than this share of the squared change


@dataclass(frozen=True)
class Jpeg(Rule):
    """The slope of a JPEG whose rounding is smooth, so that the search sees which coefficients are about to jump.

    Each image's quality, the order of the colours and their subsampling are read from what went in and came out.
    """

    copies = True
    softness: float = 0.1

    def __str__(self) -> str:
        return f"a smooth copy of JPEG ({self.softness:.2g})"

    def begin(self, run: Rewiring) -> None:
        run.twin = lambda before, after: _twin(before, after, self.softness * run.heat)


def _twin(before: Tensor, after: Tensor, width: float) -> Tensor | None:
    grey = before.shape[1] != 3
    if min(before.shape[2:]) < 8:
        return None
    given, made = (255 * (each.flatten(0, 1)[:, None] if grey else each) - 128 for each in (before, after))
    colours = given.new_tensor([[1.0]] if grey else _YCBCR)
    fits = [
        (order, *_fitted_quality(*(_mixed(order[:1], each.detach()) for each in (given, made))))
        for order in ([colours] if grey else [colours, colours.flip(1)])  # OpenCV reads RGB as BGR
    ]
    colours, qualities, unexplained = min(fits, key=lambda fit: fit[2])
    if not unexplained < _EXPLAINED:
        return None
    tables, planes = _tables().to(given.device)[qualities, :, None, None, None], _mixed(colours, given)
    parts = [_rounded(planes[:, :1], tables[:, 0], width)]
    if not grey:
        wanted = _mixed(colours[1:], made)
        tried = (_subsampled(planes[:, 1:], tables[:, 1], width, by) for by in ((2, 2), (1, 1)))
        parts.append(min(tried, key=lambda each: float((each.detach() - wanted).square().sum())))
    inverse = torch.linalg.inv(colours.cpu()).to(colours.device)
    return (_mixed(inverse, torch.cat(parts, 1)) + 128).view(before.shape) / 255


def _fitted_quality(given: Tensor, made: Tensor) -> tuple[Tensor, float]:
    """For each luma plane, the table that best explains it, and the share of all the change that those leave."""
    given, made = (_transformed(each).flatten(1, 3) for each in (given, made))
    few = slice(None, None, max(given.shape[1] // _FITTED_BLOCKS, 1))
    given, made, steps = given[:, None, few], made[:, None, few], _tables()[:, :1].to(given.device)
    errors, qualities = ((given / steps).round_().mul_(steps).sub_(made)).square_().sum((2, 3, 4)).min(1)
    return qualities, float(errors.sum() / (given - made).square().sum())


@cache
def _tables() -> Tensor:
    """The steps of luma and chroma at each of the 100 qualities, (100, 2, 8, 8)."""

    def at(quality: int) -> list[list[int]]:
        Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "JPEG", quality=quality)
        file.seek(0)
        return list(JpegImageFile(file).quantization.values())

    return torch.tensor([at(quality) for quality in range(1, 101)], dtype=torch.float32).view(100, 2, 8, 8)


def _mixed(matrix: Tensor, planes: Tensor) -> Tensor:
    return F.conv2d(planes, matrix[..., None, None])


def _cosines(like: Tensor) -> Tensor:
    index = torch.arange(8, device=like.device, dtype=like.dtype)
    return F.normalize(torch.cos(math.pi / 8 * torch.outer(index, index + 0.5)))


def _transformed(planes: Tensor) -> Tensor:
    """The cosine transform of each 8 x 8 block, (images, planes, rows, columns, 8, 8)."""
    padded, basis = F.pad(planes, (0, -planes.shape[3] % 8, 0, -planes.shape[2] % 8), "replicate"), _cosines(planes)
    return basis @ padded.unflatten(3, (-1, 8)).unflatten(2, (-1, 8)).transpose(3, 4) @ basis.T


def _rounded(planes: Tensor, steps: Tensor, width: float) -> Tensor:
    basis, levels = _cosines(planes), _transformed(planes) / steps
    smooth = staircase(levels, width)
    blocks = basis.T @ ((smooth + (levels.round() - smooth).detach()) * steps) @ basis
    return blocks.transpose(3, 4).flatten(4).flatten(2, 3)[..., : planes.shape[2], : planes.shape[3]]


def _subsampled(planes: Tensor, steps: Tensor, width: float, by: tuple[int, int]) -> Tensor:
    small = _rounded(F.avg_pool2d(planes, by, ceil_mode=True), steps, width)
    return F.interpolate(small, scale_factor=by, mode="bilinear")[..., : planes.shape[2], : planes.shape[3]]
