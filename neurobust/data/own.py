"""A user's own images, from an `.npz` file or from folders."""

import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from neurobust.data.arrays import read_npz
from neurobust.data.images import MAX_SIDE, check_limits
from neurobust.data.module import ImageData
from neurobust.data.pictures import class_name, find_pictures, read_picture, subfolders
from neurobust.data.splits import Contents, Split, fixed_shuffle
from neurobust.errors import InputError
from neurobust.runtime.settings import at_least, recorded

_INSTEAD_OF_TEST = ("val", "valid", "validation")


def _classes_in(folder: Path) -> set[str]:
    return {class_name(path.name) for path in subfolders(folder)}


def _contents(splits: dict[str, Split], class_names: list[str], source: Path) -> Contents:
    if len(class_names) < 2:
        raise InputError(f"{source} has {len(class_names)} class; a classifier needs at least 2.")
    test = splits.get("test")
    # Own data is often sorted by class, and an evaluation may take only the first so many images.
    return Contents(splits.get("train"), test and test.subset(fixed_shuffle(len(test))), class_names)


class Npz(ImageData):
    """An `.npz` file, given as `root`, with `train_x` and `train_y`, `test_x` and `test_y`, or all four.

    Images are uint8, or floats in [0, 1]: NHW, NHWC or NCHW. Labels count from 0. `class_names` is optional.
    """

    def read(self) -> Contents:
        if not self.root.is_file():
            raise InputError(f"There is no .npz file at {self.root}. Set --data.root to one.")
        return _contents(*read_npz(self.root), self.root)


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
        class_names: The classes in the order of the model's logits. The default is the folders' names, sorted.
        test_only: Take the pictures in `root/CLASS/` as test images, for a model that was trained on none of them.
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
        class_names: Sequence[str | int] | None = None,
        test_only: bool = False,
    ) -> None:
        super().__init__(root, batch_size, held_out, train_images)
        at_least(1, size=size)
        if size is not None and size > MAX_SIDE:
            raise InputError(f"size is {size}, which passes the limit of {MAX_SIDE} pixels a side.")
        self.size, self.greyscale, self.test_only = size, greyscale, test_only
        self.class_names = [class_name(str(name)) for name in class_names or ()]
        if len(set(self.class_names)) < len(self.class_names):
            raise InputError(f"class_names names a class twice: {self.class_names}.")

    def read(self) -> Contents:
        folders = self._folders()
        files = {split: find_pictures(folder) for split, folder in folders.items()}
        names = self.class_names or sorted({name for name, _ in files.get("train") or files["test"]})
        for split, found in files.items():
            if unknown := {name for name, _ in found} - set(names):
                known = "class_names" if self.class_names else folders["train"]
                raise InputError(f"{folders[split]} has classes that {known} lacks: {sorted(unknown)}.")
        label_of = {name: label for label, name in enumerate(names)}
        first = next(iter(files.values()))[0][1]
        shape = read_picture(first, self.size, self.greyscale).shape
        for split, found in files.items():
            check_limits(folders[split], (len(found), *shape))
        splits = {}
        for split, found in files.items():
            images = np.empty((len(found), *shape), np.uint8)
            for index, (_, path) in enumerate(found):
                if (pixels := read_picture(path, self.size, self.greyscale)).shape != shape:
                    raise InputError(f"{path} and {first} differ in size. Set --data.size to scale all pictures.")
                images[index] = pixels
            splits[split] = Split(torch.from_numpy(images), torch.tensor([label_of[name] for name, _ in found]))
        return _contents(splits, names, self.root)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage != "fit" and self._folders() == {"train": self.root}:
            warnings.warn(
                f"{self.root} has no test folder, so only the {len(self.held_out_split)} pictures that fit holds out "
                "are scored. If the model was trained on none of its pictures, set --data.test_only true.",
                stacklevel=1,
            )

    def _folders(self) -> dict[str, Path]:
        """The folder of each split."""
        if not self.root.is_dir():
            raise InputError(f"There is no folder at {self.root}. Set --data.root to one with a subfolder a class.")
        inside = {path.name.lower(): path for path in subfolders(self.root)}
        folders: dict[str, Path] = {split: inside[split] for split in ("train", "test") if split in inside}
        if folders or len(inside) == 1:  # among other folders, `valid` is a class
            for name in filter(inside.__contains__, _INSTEAD_OF_TEST):
                # ImageNet's val folder, for one, is not sorted into classes.
                if "train" not in folders or set() < _classes_in(inside[name]) <= _classes_in(folders["train"]):
                    folders.setdefault("test", inside[name])
        return folders or {"test" if self.test_only else "train": self.root}
