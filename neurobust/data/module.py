"""The base data module: which images go to which loop."""

import math
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import torch.distributed as dist
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from neurobust.data.classes import are_numbers, class_name, listed, positions
from neurobust.data.pictures import Prepare
from neurobust.data.splits import Contents, Split, fixed_shuffle
from neurobust.errors import InputError
from neurobust.runtime.settings import arguments_of, at_least, recorded

if TYPE_CHECKING:
    from neurobust.stock import Pretrained
    from neurobust.stock.libraries import Declared

_HELD_OUT = 2000
_POOL_IMAGES, _POOL_BYTES = 50_000, 2**28
_WHOLE_POOL = 60_000  # a set of up to MNIST's size is not sampled, if its bytes fit


def _has_room(device: torch.device, size: int) -> bool:
    """Whether a GPU can hold this many bytes of images without crowding out the training."""
    return device.type == "cuda" and size <= torch.cuda.get_device_properties(device).total_memory // 32


class _UnpaddedSampler(DistributedSampler[int]):
    """Shares a split among ranks without repeating images to make the shares equal."""

    def __init__(self, split: Split) -> None:
        super().__init__(split, shuffle=False)
        self._share = range(self.rank, len(split), self.num_replicas)

    def __iter__(self) -> Iterator[int]:
        return iter(self._share)

    def __len__(self) -> int:
        return len(self._share)


class ImageData(LightningDataModule):
    """Labelled images. `fit` validates on images held out of the training set; `validate` and `test` use the test set.

    Args:
        root: Where the data is.
        batch_size: Images in a batch, on each device.
        held_out: Training images set aside for validation, always the same ones. 0 trains on all.
            The default is 2,000, or a tenth of a set of under 20,000.
        train_images: Train on only this many of the rest, always the same ones.

    Attributes:
        usual_eps: The budget that attacks on this data get by default, by norm.
    """

    usual_eps: ClassVar[Mapping[str, float]] = {}
    published_as: ClassVar[str | None] = None

    @recorded
    def __init__(
        self,
        root: str | Path = "data",
        batch_size: int = 128,
        held_out: int | None = None,
        train_images: int | None = None,
    ) -> None:
        super().__init__()
        at_least(1, batch_size=batch_size, train_images=train_images)
        at_least(0, held_out=held_out)
        root = os.path.expanduser(root)  # noqa: PTH111  # Path's own raises on ~typo
        self.root = arguments_of(self)["root"] = Path(root).absolute()
        self.batch_size, self.held_out, self.train_images = batch_size, held_out, train_images
        self._fitting, self._order_known = True, False
        self._unsplit: Contents | None = None  # what `score_all` replaced, for a later fit
        self._stock: Declared | None = None

    @property
    def title(self) -> str:
        """The name that reports give the data."""
        return self.published_as or self.root.name

    def read(self) -> Contents:
        """Reads the source. This is all that a subclass must add."""
        raise NotImplementedError

    @cached_property
    def _as_read(self) -> Contents:
        return self.read()

    @cached_property
    def contents(self) -> Contents:
        return self._as_read

    def match_model(self, model: "Pretrained") -> None:
        """Gives pictures a stock model's own scaling and cropping, and labels its order of classes."""
        self._stock = model.declared
        for read in ("_as_read", "contents", "_training", "_scored", "_pool"):
            vars(self).pop(read, None)
        self.match_classes(model.declared.classes.names)

    @property
    def _prepare(self) -> Prepare | None:
        return None if self._stock is None else self._stock.prepare

    def match_classes(self, names: Sequence[str]) -> None:
        """Relabels the images for a model whose logits stand for `names`. The data may lack some of these classes.

        Where one side has only the numbers from 0 for names, the labels stay as they are.
        """
        names, own = [class_name(name) for name in names], list(self._as_read.class_names)
        synonyms = self._stock.classes.synonyms if self._stock and names == self._stock.classes.names else ()
        found = positions(own, names, synonyms)
        if own != names and len(found) == len(own):
            self._relabel([found[name] for name in own], names)
        elif own == names or (are_numbers(own) and len(own) <= len(names)):
            self._relabel(range(len(own)), names)
        elif are_numbers(names) and len(own) == len(names):
            self._check_order()
            self._relabel(range(len(own)), own)
        else:
            raise InputError(
                f"{self.root} has classes that the model lacks: {listed(name for name in own if name not in found)}. "
                f"The model's classes are {listed(names)}."
            )
        self._order_known = True

    def _relabel(self, labels: Sequence[int], names: list[str]) -> None:
        if names != list(self.contents.class_names):
            read = self._as_read
            train, test = (split and split.relabelled(torch.tensor(labels)) for split in (read.train, read.test))
            self._replace(replace(read, train=train, test=test, class_names=names))

    def _replace(self, contents: Contents) -> None:
        self.contents = contents
        for derived in ("_training", "_scored", "_pool"):
            vars(self).pop(derived, None)

    def score_all(self) -> None:
        """For a model that was not fitted on this data: unsplit images are all test images, unless held_out is set."""
        if self._as_read.unsplit and self.held_out is None:
            self._unsplit = self._as_read
            self._as_read, contents = (
                replace(each, train=None, test=each.train and each.train.shuffled(), unsplit=False)
                for each in (self._as_read, self.contents)
            )
            self._replace(contents)

    def expect_foreign_weights(self, fitting: bool) -> None:
        """For weights of which neither the classes nor the training images are known. Refuses what that leaves open."""
        self._check_order()
        if fitting:
            return
        self.score_all()
        if self.contents.test is None and self.held_out is None and "test" not in self.contents.doubts:
            passed_over = self.contents.unlabelled and f" There are no labels for {listed(self.contents.unlabelled)}."
            raise InputError(
                f"{self.root} has only training images, and weights from elsewhere may have been trained on any of "
                f"them.{passed_over or ''} Give a `test` folder, or arrays test_x and test_y."
            )

    def _check_order(self) -> None:
        if self.contents.unordered and not self._order_known:
            names = self.contents.class_names
            raise InputError(
                f"The order of the classes in {self.root} is not clear, and the model does not name its own. Set "
                f"--data.class_order to numeric ({listed(names)}), or to text, as torchvision and Keras sort them "
                f"({listed(sorted(names))}), or list them in --data.class_names."
            )

    @cached_property
    def _training(self) -> tuple[Split, Split]:
        everything = self.contents.train
        if everything is None:
            raise InputError(
                self.contents.doubts.get("train", f"{self.root} has no training images for {type(self).__name__}.")
            )
        held_out = min(_HELD_OUT, len(everything) // 10) if self.held_out is None else self.held_out
        if held_out >= len(everything):
            raise InputError(f"held_out is {held_out}, which leaves none of the {len(everything)} training images.")
        order = fixed_shuffle(len(everything))
        return everything.subset(order[held_out:][: self.train_images]), everything.subset(order[:held_out])

    @cached_property
    def _scored(self) -> Split:
        contents = self.contents
        if "test" in contents.doubts:
            raise InputError(contents.doubts["test"])
        if not (split := contents.test or self.held_out_split):
            raise InputError(f"{self.root} has no test images, and none are held out of its training images.")
        if contents.test is None and (contents.unsplit or contents.unlabelled):
            warnings.warn(
                f"{self.root} has no labelled test split, so only the {len(split)} pictures that fit holds out are "
                "scored. To score a whole folder that the model was not trained on, set --data.test_only true.",
                stacklevel=1,
            )
        return split

    @property
    def train_split(self) -> Split:
        return self._training[0]

    @property
    def held_out_split(self) -> Split:
        return self._training[1]

    @property
    def test_split(self) -> Split:
        """The test images, or the held-out ones if there are none."""
        self._check_order()
        return self._scored

    def evaluation_split(self) -> tuple[str, Split]:
        """The name and the images of the split that the running stage is scored on."""
        split = self.held_out_split if self._fitting else self._scored
        return "test" if split is self.contents.test else "held-out", split

    def pool(self) -> Tensor | None:
        """Training images for a surrogate to learn on: all in their order, or a fixed sample of a large set."""
        return self._pool

    @cached_property
    def _pool(self) -> Tensor | None:
        if (train := self.contents.train) is None:
            return None
        shape = self._image_shape()
        room = _POOL_BYTES // (math.prod(shape) * train.itemsize)
        whole = len(train) <= min(room, _WHOLE_POOL)
        chosen = slice(None) if whole else fixed_shuffle(len(train))[: min(room, _POOL_IMAGES)].sort().values
        images = train.sample(chosen, shape)
        return images if len(images) else None

    def name_of(self, dataset: object) -> str | None:
        """Which of this module's splits `dataset` is, if any."""
        if dataset is not None and dataset is self.contents.test:
            return "test"
        splits = () if self.contents.train is None else zip(("training", "held-out"), self._training, strict=True)
        return next((name for name, split in splits if split is dataset), None)

    def shape_settings(self) -> dict[str, Any]:
        """The network arguments that the data decides."""
        if len(names := self.contents.class_names) < 2:
            raise InputError(f"{self.root} has 1 class, {listed(names)}; a classifier needs at least 2.")
        shape = list(self._image_shape())
        return {"image_shape": shape, "in_channels": shape[0], "num_classes": len(names)}

    def _image_shape(self) -> tuple[int, ...]:
        train, test = self.contents.train, self.contents.test
        split = (train or test) if self._fitting else (test or train)
        assert split is not None
        return split.image_shape

    def prepare_data(self) -> None:
        _ = self.contents  # downloads on one process, before the others look

    def setup(self, stage: str) -> None:
        """Reads the pixels that the stage uses and no others, so that a damaged file stops a run before it begins.

        A large test split is left to be read a batch at a time.
        """
        self._fitting = stage == "fit"
        if self._fitting and self._unsplit is not None:
            self._as_read, self._unsplit = self._unsplit, None
            self._replace(self._as_read)
        self._order_known |= self._fitting  # the model learns this order
        for split in self._training if self._fitting else [self._scored]:
            if self._fitting or not split.streams:
                _ = split.images

    def train_dataloader(self) -> DataLoader[Any]:
        # A last batch of one image would break BatchNorm. The shuffle leaves out other images each epoch.
        drop_last = len(self.train_split) >= self.batch_size * (dist.get_world_size() if dist.is_initialized() else 1)
        split = self.train_split
        if self.trainer is not None and _has_room(device := self.trainer.strategy.root_device, split.images.nbytes):
            split = Split(split.images.to(device), split.labels.to(device))
        return DataLoader(split, self.batch_size, shuffle=True, drop_last=drop_last, collate_fn=tuple)

    def val_dataloader(self) -> DataLoader[Any] | list[DataLoader[Any]]:
        split = self.held_out_split if self._fitting else self.test_split
        return self._in_order(split) if len(split) else []

    def test_dataloader(self) -> DataLoader[Any]:
        return self._in_order(self.test_split)

    def _in_order(self, split: Split) -> DataLoader[Any]:
        sampler = _UnpaddedSampler(split) if dist.is_initialized() else None
        return DataLoader(split, self.batch_size, sampler=sampler, collate_fn=tuple)
