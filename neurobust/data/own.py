"""A user's own images, from an `.npz` file or from folders."""

import unicodedata
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from neurobust.data.formats import reading
from neurobust.data.module import ImageData
from neurobust.data.splits import Contents, Split, fixed_shuffle
from neurobust.errors import InputError
from neurobust.images import MAX_BYTES, MAX_SIDE
from neurobust.settings import at_least, recorded

_MAX_CLASSES = 100_000
_SPLITS = ("train", "test")
_PICTURES = {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp", ".avif", ".jfif"}


def _contents(splits: dict[str, Split], class_names: list[str], source: Path) -> Contents:
    if len(class_names) < 2:
        raise InputError(f"{source} has {len(class_names)} class; a classifier needs at least 2.")
    test = splits.get("test")
    # Own data is often sorted by class, and an evaluation may take only the first so many images.
    return Contents(splits.get("train"), test and test.subset(fixed_shuffle(len(test))), class_names)


def _check_size(count: int, shape: tuple[int, ...], source: Path) -> None:
    if max(shape) > MAX_SIDE or count * np.prod(shape) > MAX_BYTES:
        raise InputError(
            f"{source} gives {count} images of {' x '.join(map(str, shape))}. "
            f"The limits are {MAX_SIDE} pixels a side and {MAX_BYTES / 2**30:.0f} GiB a split."
        )


class Npz(ImageData):
    """An `.npz` file, given as `root`, with `train_x` and `train_y`, `test_x` and `test_y`, or all four.

    Images are uint8, or floats in [0, 1]: NHW, NHWC or NCHW. Labels count from 0. `class_names` is optional.
    """

    def read(self) -> Contents:
        if not self.root.is_file():
            raise InputError(f"There is no .npz file at {self.root}. Set --data.root to one.")
        with reading(self.root), np.load(self.root, allow_pickle=False) as file:
            present = [name for name in _SPLITS if f"{name}_x" in file or f"{name}_y" in file]
            if not present or any(f"{name}_{part}" not in file for name in present for part in "xy"):
                raise InputError(
                    f"{self.root} needs train_x with train_y, or test_x with test_y. It holds: {', '.join(file)}."
                )
            splits = {name: Split(self._images(file, f"{name}_x"), self._labels(file, f"{name}_y")) for name in present}
            names = [str(name) for name in file["class_names"]] if "class_names" in file else None
        for name, split in splits.items():
            if len(split.images) != len(split.labels):
                raise InputError(f"{self.root}: {name}_x has {len(split.images)} images for {len(split)} labels.")
        if len({split.images.shape[1:] for split in splits.values()}) > 1:
            raise InputError(f"{self.root}: the images of train_x and test_x differ in shape.")
        count = 1 + max(int(split.labels.max()) for split in splits.values())
        if names is not None and len(names) < count:
            raise InputError(f"{self.root} has {len(names)} class_names, but labels up to {count - 1}.")
        return _contents(splits, names or [str(label) for label in range(count)], self.root)

    def _images(self, file: np.lib.npyio.NpzFile, key: str) -> torch.Tensor:
        array = file[key]
        if array.ndim not in (3, 4) or not array.size:
            raise InputError(f"{self.root}: {key} has shape {array.shape}, not NHW, NHWC or NCHW with some images.")
        if array.ndim == 3:
            array = array[:, None]
        elif array.shape[3] < array.shape[1]:  # the channels are the shorter end
            array = array.transpose(0, 3, 1, 2)
        elif array.shape[3] == array.shape[1]:
            raise InputError(f"{self.root}: the shape {array.shape} of {key} does not tell NCHW from NHWC.")
        _check_size(len(array), array.shape[1:], self.root)
        whole, low, high = array.dtype.kind in "iu", array.min(), array.max()
        if not (low >= 0 and high <= (255 if whole else 1)) or (whole and high == 1):
            raise InputError(
                f"{self.root}: {key} is {array.dtype} from {low} to {high}. "
                "Save pixels as integers from 0 to 255, or as floats from 0 to 1."
            )
        return torch.from_numpy(np.ascontiguousarray(array, np.uint8 if whole else np.float32))

    def _labels(self, file: np.lib.npyio.NpzFile, key: str) -> torch.Tensor:
        array = file[key]
        array = array[:, 0] if array.shape[1:] == (1,) else array
        if array.ndim != 1 or array.dtype.kind not in "biuf" or not np.isin(array, np.arange(_MAX_CLASSES)).all():
            raise InputError(f"{self.root}: {key} must hold one whole number an image, from 0 to {_MAX_CLASSES - 1}.")
        return torch.from_numpy(array.astype(np.int64))


class ImageFolder(ImageData):
    """Pictures in `root/train/CLASS/` and `root/test/CLASS/`, in either alone, or all for training in `root/CLASS/`.

    Args:
        root: The folder.
        batch_size: Images in a batch, on each device.
        held_out: Training images set aside for validation, always the same ones. 0 trains on all.
            The default is 2,000, or a tenth of a set of under 20,000.
        train_images: Train on only this many of the rest, always the same ones.
        size: Scale and centre-crop every picture to this square. Without it, all must have one size.
        greyscale: Give one channel, not three.
    """

    @recorded
    def __init__(
        self,
        root: str | Path = "data",
        batch_size: int = 128,
        held_out: int | None = None,
        train_images: int | None = None,
        size: int | None = None,
        greyscale: bool = False,
    ) -> None:
        super().__init__(root, batch_size, held_out, train_images)
        at_least(1, size=size)
        self.size, self.greyscale = size, greyscale

    def read(self) -> Contents:
        if not self.root.is_dir():
            raise InputError(f"There is no folder at {self.root}. Set --data.root to one with a subfolder a class.")
        inside = {path.name.lower(): path for path in self.root.iterdir() if path.is_dir()}
        folders = {name: inside[name] for name in _SPLITS if name in inside} or {"train": self.root}
        files = {name: self._files(folder) for name, folder in folders.items()}
        names = sorted({name for name, _ in files.get("train") or files["test"]})
        if unknown := {name for name, _ in files.get("test", [])} - set(names):
            raise InputError(f"{folders['test']} has classes that {folders['train']} lacks: {sorted(unknown)}.")
        label_of = {name: label for label, name in enumerate(names)}
        first = next(iter(files.values()))[0][1]
        shape = self._pixels(first).shape
        splits = {}
        for split, found in files.items():
            _check_size(len(found), shape, self.root)
            images = np.empty((len(found), *shape), np.uint8)
            for index, (_, path) in enumerate(found):
                if (pixels := self._pixels(path)).shape != shape:
                    raise InputError(f"{path} and {first} differ in size. Set --data.size to scale all pictures.")
                images[index] = pixels
            splits[split] = Split(torch.from_numpy(images), torch.tensor([label_of[name] for name, _ in found]))
        return _contents(splits, names, self.root)

    @staticmethod
    def _files(folder: Path) -> list[tuple[str, Path]]:
        """Each picture with its class. Hidden files and folders are passed over."""
        found = [
            (unicodedata.normalize("NFC", directory.name), path)
            for directory in sorted(folder.iterdir())
            for path in sorted(directory.rglob("*"))
            if path.suffix.lower() in _PICTURES and not any(p.startswith(".") for p in path.relative_to(folder).parts)
        ]
        if not found:
            raise InputError(f"{folder} has no pictures in subfolders. It needs one subfolder for each class.")
        return found

    def _pixels(self, path: Path) -> np.ndarray:
        with reading(path), Image.open(path) as opened:
            picture = ImageOps.exif_transpose(opened)
            if picture.mode.startswith("I;16"):  # convert() would clip these at 255
                picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            elif picture.mode in ("I", "F"):
                raise InputError(f"{path} has 32-bit pixels, whose range is unknown. Save it with 8 or 16 bits.")
            picture = picture.convert("L" if self.greyscale else "RGB")
            if self.size:
                _check_size(1, (self.size,), self.root)
                picture = ImageOps.fit(picture, (self.size, self.size))
            return np.atleast_3d(np.asarray(picture)).transpose(2, 0, 1)
