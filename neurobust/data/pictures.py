"""Decodes picture files."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from neurobust.data.formats import reading
from neurobust.data.images import MAX_SIDE, check_limits
from neurobust.errors import InputError

SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp", ".avif", ".jfif")
Prepare = Callable[[Image.Image], Tensor]  # a model's own scaling and cropping, from an RGB picture to uint8 CHW
_MAX_PIXELS = 80_000_000  # of a picture that is then scaled down; Pillow warns of a decompression bomb from 89 million

# Pillow goes by a file's content, and would hand PostScript under any name to Ghostscript, which runs it.
_FORMATS = sorted({name for suffix, name in Image.registered_extensions().items() if suffix in SUFFIXES})


@dataclass(frozen=True)
class Pictures:
    """The files of one split, as a `Source`."""

    folder: Path
    paths: Sequence[str]
    size: int | None
    greyscale: bool
    prepare: Prepare | None = None
    itemsize = 1
    seeks = True

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return (1 if self.greyscale else 3, self.size, self.size) if self.size else self._picture(0).shape

    def read(self, rows: Tensor) -> Tensor:
        check_limits(self.folder, (len(rows), *self.shape))
        images = np.empty((len(rows), *self.shape), np.uint8)
        for row, index in zip(*(each.tolist() for each in rows.sort()), strict=True):  # as they lie on disk
            if (pixels := self._picture(row)).shape != self.shape:
                raise InputError(
                    f"{self.paths[row]} and {self.paths[0]} differ in size. Set --data.size to scale all pictures."
                )
            images[index] = pixels
        return torch.from_numpy(images)

    def sample(self, rows: Tensor, shape: Sequence[int]) -> Tensor:
        images, count, refusal = np.empty((len(rows), *shape), np.uint8), 0, None
        for row in rows.tolist():
            try:
                images[count] = self._picture(row, (shape[2], shape[1]))
                count += 1
            except InputError as error:
                refusal = error
        if refusal:
            warnings.warn(f"{len(rows) - count:,} training pictures are left out of the pool. {refusal}", stacklevel=1)
        return torch.from_numpy(images[:count])

    def _picture(self, row: int, size: tuple[int, int] | None = None) -> np.ndarray:
        """A picture that is too large is not decoded."""
        path, size = Path(self.paths[row]), (self.size, self.size) if self.size else size
        with reading(path), Image.open(path, formats=_FORMATS) as opened:
            described = f"{path} has {opened.width:,} x {opened.height:,} pixels"
            if opened.width * opened.height > _MAX_PIXELS:
                raise InputError(f"{described}, which passes the limit of {_MAX_PIXELS:,} for one file.")
            if not (size or self.prepare) and max(opened.size) > MAX_SIDE:
                raise InputError(f"{described}, and the limit is {MAX_SIDE} a side. Set --data.size to scale it.")
            return pixels_of(ImageOps.exif_transpose(opened), path, self.greyscale, size, self.prepare, opened.format)


def pixels_of(
    picture: Image.Image,
    name: object,
    greyscale: bool,
    size: tuple[int, int] | None = None,
    prepare: Prepare | None = None,
    file_format: str | None = None,
) -> np.ndarray:
    """uint8 CHW on white, from `prepare`, or else scaled and centre-cropped to `size`."""
    if picture.mode.startswith("I;16") or (picture.mode, file_format) == ("I", "PPM"):
        deep = np.asarray(picture)  # convert() would clip at 255
        clear = deep == picture.info.get("transparency", -1)
        picture = Image.fromarray(np.where(clear, 255, deep >> 8).astype(np.uint8))
    elif picture.mode in ("I", "F"):
        raise InputError(f"{name} has 32-bit pixels, whose range is unknown. Save it with 8 or 16 bits.")
    if picture.has_transparency_data:
        picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture.convert("RGBA"))
    if prepare is not None:
        return prepare(picture.convert("RGB")).numpy()
    picture = picture.convert("L" if greyscale else "RGB")
    return np.atleast_3d(np.array(ImageOps.fit(picture, size) if size else picture)).transpose(2, 0, 1)
