"""Operations that move pixels. Each takes float32 NCHW images and one parameter, or one row of them, per image."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

MAX_ASPECT = 4 / 3
CROP_ATTEMPTS = 10


def draw_crops(count: int, height: int, width: int, min_area: float, device: torch.device) -> Tensor:
    """Draw rows of (top, left, height, width) in whole pixels: the first attempt that fits, or else a centre crop."""
    area, aspect, down, across = torch.rand(4, count, CROP_ATTEMPTS, dtype=torch.float32, device=device)
    side = (height * width * (min_area + (1 - min_area) * area)).sqrt()
    stretch = math.sqrt(MAX_ASPECT) ** (2 * aspect - 1)
    rows, columns = (side / stretch).round(), (side * stretch).round()
    fits = (rows >= 1) & (rows <= height) & (columns >= 1) & (columns <= width)
    top, left = (down * (height - rows + 1)).floor(), (across * (width - columns + 1)).floor()
    attempts = torch.stack([top, left, rows, columns], dim=2)
    crops = attempts.take_along_dim(fits.byte().argmax(1).view(-1, 1, 1), dim=1).squeeze(1)

    tall, wide = min(height, round(width * MAX_ASPECT)), min(width, round(height * MAX_ASPECT))
    centre = [crops.new_full((), value) for value in ((height - tall) // 2, (width - wide) // 2, tall, wide)]
    return crops.where(fits.any(1, keepdim=True), torch.stack(centre))


def resized_crop(images: Tensor, crops: Tensor) -> Tensor:
    """Enlarge each (top, left, height, width) box to the size of the image, bilinearly."""
    height, width = images.shape[2:]
    top, left, rows, columns = crops.T.reshape(4, -1, 1, 1)
    x, y = _pixel_centres(images)
    # Stopping at the centres of the box's outer pixels keeps their neighbours outside it from bleeding in.
    x = (x * columns / width).clamp(min=0.5).minimum(columns - 0.5) + left
    y = (y * rows / height).clamp(min=0.5).minimum(rows - 0.5) + top
    return _sample(images, x, y)


def draw_offsets(count: int, shift: int, device: torch.device) -> Tensor:
    """Draw rows of (down, right), each uniform from -shift to shift pixels."""
    return torch.randint(-shift, shift + 1, (count, 2), device=device)


def translate(images: Tensor, offsets: Tensor) -> Tensor:
    """Move each image (down, right) by whole pixels, filling with zeros."""
    for dim, offset in zip((2, 3), offsets.T, strict=True):
        size = images.shape[dim]
        source = torch.arange(size, device=images.device) - offset[:, None]
        source = source[:, None, :, None] if dim == 2 else source[:, None, None, :]
        inside = source.clamp(0, size - 1)
        images = images.gather(dim, inside.expand_as(images)).mul_((inside == source).float())
    return images


def mirror(images: Tensor, chosen: Tensor) -> Tensor:
    """Swap left and right in the images for which ``chosen`` is true."""
    columns = torch.arange(images.shape[3], device=images.device)
    return images.gather(3, columns.flip(0).where(chosen.view(-1, 1, 1, 1), columns).expand_as(images))


def slide_x(images: Tensor, fraction: Tensor) -> Tensor:
    """Move right by a fraction of the width, cut to whole pixels."""
    return translate(images, F.pad((fraction.view(-1, 1) * images.shape[3]).long(), (1, 0)))


def slide_y(images: Tensor, fraction: Tensor) -> Tensor:
    """Move down by a fraction of the height, cut to whole pixels."""
    return translate(images, F.pad((fraction.view(-1, 1) * images.shape[2]).long(), (0, 1)))


def shear_x(images: Tensor, slope: Tensor) -> Tensor:
    """Move each row left by ``slope`` times its distance from the top edge."""
    x, y = _pixel_centres(images)
    return _sample(images, x + slope.view(-1, 1, 1) * y, y)


def shear_y(images: Tensor, slope: Tensor) -> Tensor:
    """Move each column up by ``slope`` times its distance from the left edge."""
    x, y = _pixel_centres(images)
    return _sample(images, x, y + slope.view(-1, 1, 1) * x)


def rotate(images: Tensor, degrees: Tensor) -> Tensor:
    """Turn anticlockwise about the centre."""
    height, width = images.shape[2:]
    x, y = _pixel_centres(images)
    x, y = x - width / 2, y - height / 2
    angle = degrees.view(-1, 1, 1).deg2rad()
    cos, sin = angle.cos(), angle.sin()
    return _sample(images, width / 2 + cos * x - sin * y, height / 2 + sin * x + cos * y)


def _pixel_centres(images: Tensor) -> tuple[Tensor, Tensor]:
    """Distances from the left edge, as a row, and from the top edge, as a column."""
    y, x = (torch.arange(size, dtype=images.dtype, device=images.device) + 0.5 for size in images.shape[2:])
    return x, y[:, None]


def _sample(images: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Read bilinearly at the given distances from the left and top edges, with zeros outside the image."""
    height, width = images.shape[2:]
    grid = torch.stack(torch.broadcast_tensors(x * (2 / width) - 1, y * (2 / height) - 1), dim=-1)
    return F.grid_sample(images, grid, align_corners=False)
