"""Finds the pictures in folders of classes, and decodes them."""

import os
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from neurobust.data.formats import reading
from neurobust.data.images import MAX_IMAGES, MAX_SIDE
from neurobust.errors import InputError

_MAX_PIXELS = 80_000_000  # of a picture that is then scaled down; Pillow warns of a decompression bomb from 89 million
_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp", ".avif", ".jfif"}
_OTHER_PICTURES = {".heic", ".heif", ".jp2", ".jxl", ".dng", ".cr2", ".nef", ".arw", ".dcm", ".svg", ".psd", ".eps"}
_HIDDEN = (".", "__MACOSX", "@eaDir")  # the last holds a Synology drive's thumbnails

# Pillow goes by a file's content, and would hand PostScript under any name to Ghostscript, which runs it.
_FORMATS = sorted({name for suffix, name in Image.registered_extensions().items() if suffix in _SUFFIXES})


def subfolders(folder: Path) -> list[Path]:
    """Those that are not hidden, sorted."""
    with reading(folder):
        return sorted(path for path in folder.iterdir() if path.is_dir() and not path.name.startswith(_HIDDEN))


def class_name(text: str) -> str:
    """One spelling for the accents that macOS stores apart from their letters."""
    return unicodedata.normalize("NFC", text)


def find_pictures(folder: Path) -> list[tuple[str, Path]]:
    """Each picture with its class, in a fixed order. Warns of what may be missing."""
    found: list[tuple[str, Path]] = []
    unread, empty = [], []
    for directory in subfolders(folder):
        paths = []
        for path in _files(directory):
            if (suffix := path.suffix.lower()) in _SUFFIXES:
                paths.append(path)
            elif suffix in _OTHER_PICTURES:
                unread.append(path)
            if len(found) + len(paths) > MAX_IMAGES:
                raise InputError(f"{folder} passes the limit of {MAX_IMAGES:,} images.")
        name = class_name(directory.name)
        found += [(name, path) for path in sorted(paths)]
        empty += [] if paths else [directory.name]
    if unread:
        message = f"Pictures in formats that are not read: {len(unread)}, such as {unread[0]}. Convert them to PNG."
        warnings.warn(message, stacklevel=2)
    if not found:
        raise InputError(f"{folder} has no pictures in subfolders. It needs one subfolder for each class.")
    if empty:
        warnings.warn(f"{folder} has no pictures in {', '.join(empty)}.", stacklevel=2)
    return found


def _files(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise InputError(f"{error.filename} cannot be read: {error.strerror}.") from error

    for parent, folders, names in os.walk(folder, onerror=refuse):
        folders[:] = [name for name in folders if not name.startswith(_HIDDEN)]
        yield from (Path(parent, name) for name in names if not name.startswith("."))


def read_picture(path: Path, size: int | None, greyscale: bool) -> np.ndarray:
    """Upright uint8 CHW, scaled and centre-cropped to `size`. A picture that is too large is not decoded."""
    with reading(path), Image.open(path, formats=_FORMATS) as opened:
        described = f"{path} has {opened.width:,} x {opened.height:,} pixels"
        if opened.width * opened.height > _MAX_PIXELS:
            raise InputError(f"{described}, which passes the limit of {_MAX_PIXELS:,} for one file.")
        if size is None and max(opened.size) > MAX_SIDE:
            raise InputError(f"{described}, and the limit is {MAX_SIDE} a side. Set --data.size to scale it.")
        picture = ImageOps.exif_transpose(opened)
        if picture.mode.startswith("I;16") or (picture.mode, opened.format) == ("I", "PPM"):
            picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))  # convert() would clip at 255
        elif picture.mode in ("I", "F"):
            raise InputError(f"{path} has 32-bit pixels, whose range is unknown. Save it with 8 or 16 bits.")
        picture.info.pop("transparency", None)  # or convert() warns that it drops a palette's
        picture = picture.convert("L" if greyscale else "RGB")
        if size:
            picture = ImageOps.fit(picture, (size, size))
        return np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1)
