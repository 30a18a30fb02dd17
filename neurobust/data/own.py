"""A user's own images, from an `.npz` file or from folders."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from neurobust.data.arrays import read_npz
from neurobust.data.classes import class_name, listed, numerically, positions
from neurobust.data.images import MAX_SIDE
from neurobust.data.layout import layout_of
from neurobust.data.listing import find_pictures
from neurobust.data.module import ImageData
from neurobust.data.pictures import Pictures
from neurobust.data.splits import Contents, LazySplit
from neurobust.errors import InputError
from neurobust.runtime.settings import at_least, one_of, recorded


class Npz(ImageData):
    """An `.npz` file, given as `root`, with `train_x` and `train_y`, `test_x` and `test_y`, or names like these.

    Images are from 0 to 255, or floats in [0, 1]: NHW, NHWC or NCHW. Labels count from 0, or are one-hot.
    `class_names` is optional.
    """

    def read(self) -> Contents:
        if not self.root.is_file():
            raise InputError(f"There is no .npz file at {self.root}. Set --data.root to one.")
        contents = read_npz(self.root)
        return replace(contents, test=contents.test and contents.test.shuffled())


class ImageFolder(ImageData):
    """Pictures in `root/train/CLASS/` and `root/test/CLASS/`, under names like these, or in `root/CLASS/`.

    Args:
        root: The folder.
        batch_size: Images in a batch, on each device.
        held_out: Training images set aside for validation, always the same ones. 0 trains on all.
            The default is 2,000, or a tenth of a set of under 20,000.
        train_images: Train on only this many of the rest, always the same ones.
        size: Scale and centre-crop every picture to this square. Without it, all must have one size, unless a stock
            model brings its own scaling.
        greyscale: Give one channel, not three.
        class_names: The classes in the order of the model's logits. The default is the folders' names, sorted.
        test_only: Take the pictures in `root/CLASS/` as test images, for a model that was trained on none of them.
        class_order: How to sort the folders' names: numeric puts 2 before 10, and text, as torchvision and Keras do,
            puts 10 before 2. Weights from elsewhere need it, or class_names, where the two differ.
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
        class_order: str | None = None,
    ) -> None:
        super().__init__(root, batch_size, held_out, train_images)
        at_least(1, size=size)
        if size is not None and size > MAX_SIDE:
            raise InputError(f"size is {size}, which passes the limit of {MAX_SIDE} pixels a side.")
        if class_order is not None:
            one_of(("numeric", "text"), class_order=class_order)
        self.size, self.greyscale, self.test_only, self.class_order = size, greyscale, test_only, class_order
        self.class_names = [class_name(name) for name in class_names or ()]
        if len(set(self.class_names)) < len(self.class_names):
            raise InputError(f"class_names names a class twice: {self.class_names}.")

    def read(self) -> Contents:
        if not self.root.is_dir():
            raise InputError(f"There is no folder at {self.root}. Set --data.root to one with a subfolder a class.")
        layout = layout_of(self.root, self.class_names, self.test_only)
        doubts, names, splits = dict(layout.doubts), self.class_names, {}
        for split, folder in layout.folders.items():  # the training folder is first, and so gives the names
            classes, paths = zip(*find_pictures(folder), strict=True)
            own = sorted(set(classes))
            names = names or (own if self.class_order == "text" else numerically(own))
            label_of = positions(own, names)
            if unknown := [name for name in own if name not in label_of]:
                known = "class_names" if self.class_names else layout.folders["train"]
                doubts[split] = f"{folder} has classes that {known} lacks: {listed(unknown)}."
                continue
            labels = torch.tensor([label_of[name] for name in classes])
            pictures = Pictures(folder, paths, self.size, self.greyscale, None if self.size else self._prepare)
            splits[split] = LazySplit(pictures, labels, files=paths)
        if not splits:
            raise InputError(" ".join(doubts.values()) or f"{self.root} has no split with two classes or more.")
        return Contents(
            splits.get("train"),
            splits["test"].shuffled() if "test" in splits else None,
            names,
            unsplit=layout.unsplit,
            unordered=not self.class_names and self.class_order is None and names != sorted(names),
            doubts=doubts,
            unlabelled=layout.unlabelled,
        )
