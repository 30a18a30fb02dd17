"""Finds the splits, the labels and the class names in an `.npz` file. It reads no pixels."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from neurobust.data.classes import class_name
from neurobust.data.naming import choose, role_of, words_of
from neurobust.data.npy import ImageArray, Member
from neurobust.data.splits import Contents, LazySplit
from neurobust.errors import InputError

_MAX_CLASSES = 100_000
_MAX_NAME = 1000  # characters, of four bytes each
_IMAGES = {"x", "xs", "image", "images", "img", "imgs", "inputs", "features", "pixels"}
_LABELS = {"y", "ys", "label", "labels", "lbl", "lbls", "target", "targets", "classes"}
_OTHER_NAME_KEYS = ("classes", "label_names", "target_names")


def read_npz(path: Path) -> Contents:
    members = Member.all_in(path)
    named = [key for key in _OTHER_NAME_KEYS if key in members and members[key].dtype.kind in "US"]
    names_member = next((members[key] for key in ("class_names", *named) if key in members), None)
    pairs, unlabelled = _pairs([member for member in members.values() if member is not names_member])
    unsplit = len(pairs) == 1 and not any(map(role_of, pairs))
    chosen, doubts = ({"train": next(iter(pairs))}, {}) if unsplit else choose(pairs)
    holds = f"It holds: {', '.join(members)}."
    if not chosen:
        raise InputError(f"{path} needs train_x with train_y, or test_x with test_y. {holds}")
    images, targets = ({split: _only(pairs[name][part]) for split, name in chosen.items()} for part in (0, 1))
    sources = {split: ImageArray(member) for split, member in images.items()}
    if len({source.shape for source in sources.values()}) > 1:
        raise InputError(f"{images['train']} and {images['test'].key} hold images that differ in shape.")
    names = None if names_member is None else _class_names(names_member)
    labels = {split: _labels(images[split], targets[split]) for split in chosen}
    count = max(count for _, count in labels.values())
    if names is not None and len(names) < count:
        raise InputError(f"{path} has {len(names)} class_names, but labels up to {count - 1}.")
    splits = {split: LazySplit(sources[split], labels[split][0]) for split in chosen}
    return Contents(
        splits.get("train"),
        splits.get("test"),
        names or [str(label) for label in range(count)],
        unsplit=unsplit,
        doubts={
            split: f"In {path}, {doubt}. Name the arrays that you mean {split}_x and {split}_y. {holds}"
            for split, doubt in doubts.items()
        },
        unlabelled=unlabelled,
    )


def _pairs(members: list[Member]) -> tuple[dict[str, tuple[list[Member], list[Member]]], list[str]]:
    """Images with their labels, by what their keys have in common, and the keys of the images that have none."""
    images, labels = dict[str, list[Member]](), dict[str, list[Member]]()
    for member in members:
        words = words_of(member.key)
        stem = "_".join(word for word in words if word not in _IMAGES | _LABELS) or "x"
        if _LABELS & {*words}:
            labels.setdefault(stem, []).append(member)
        elif _IMAGES & {*words} or len(member.shape) > 2:
            images.setdefault(stem, []).append(member)
    pairs = {stem: (group, labels[stem]) for stem, group in images.items() if stem in labels}
    return pairs, [group[0].key for stem, group in images.items() if stem not in labels]


def _only(group: list[Member]) -> Member:
    """`test_y` wins over `test_targets`."""
    first, *more = [member for member in group if {"x", "y"} & {*words_of(member.key)}] or group
    if more:
        raise InputError(f"{first} and {more[0].key} may each be the array to use. Keep one of them.")
    return first


def _labels(images: Member, member: Member) -> tuple[Tensor, int]:
    """The class of each image, and how many classes that shows there to be."""
    refusal = InputError(
        f"{member} must hold one whole number an image, from 0 to {_MAX_CLASSES - 1}, or one one-hot row."
    )
    if len(member.shape) not in (1, 2) or member.dtype.kind not in "biuf" or 0 in member.shape[1:]:
        raise refusal
    if member.shape[0] != images.shape[0]:
        raise InputError(f"{images} has {images.shape[0]} images for {member.shape[0]} labels.")
    parts, width = [], member.shape[1] if len(member.shape) == 2 else 1
    for rows in member.chunks() if width <= _MAX_CLASSES else ():
        if width > 1 and not (np.isin(rows, (0, 1)).all() and (rows.sum(1) == 1).all()):
            raise refusal
        parts.append(rows.argmax(1) if width > 1 else rows.ravel())
    if not parts or not np.isin(labels := np.concatenate(parts), np.arange(_MAX_CLASSES)).all():
        raise refusal
    return torch.from_numpy(labels.astype(np.int64)), max(width, int(labels.max()) + 1)


def _class_names(member: Member) -> list[str]:
    shape, dtype = member.shape, member.dtype
    if len(shape) != 1 or shape[0] > _MAX_CLASSES or dtype.kind not in "USiuf" or dtype.itemsize > 4 * _MAX_NAME:
        raise InputError(
            f"{member} must be a list of up to {_MAX_CLASSES:,} strings of up to {_MAX_NAME:,} characters, "
            f"not {dtype} of shape {shape}."
        )
    return [class_name(name.decode(errors="replace") if dtype.kind == "S" else name) for name in member.whole()]
