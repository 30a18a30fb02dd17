"""Finds the splits in a folder of pictures, and refuses a layout that could be read in two ways."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from neurobust.data.classes import class_name, listed, positions
from neurobust.data.listing import annotations, filled_subfolders
from neurobust.data.naming import choose, role_of
from neurobust.errors import InputError

_SETTLE = "Set --data.root to the folder of classes that you mean, or name the classes with --data.class_names."


@dataclass(frozen=True)
class Layout:
    """The folder of classes of "train" and of "test". The other fields are those of `Contents`."""

    folders: dict[str, Path]
    unsplit: bool = False
    doubts: dict[str, str] = field(default_factory=dict)
    unlabelled: Sequence[str] = ()


def layout_of(root: Path, class_names: Sequence[str], test_only: bool) -> Layout:
    """A folder that `class_names` names is a class, whatever else its name may say."""
    top = _unwrapped(root, class_names)
    inside = filled_subfolders(top)
    classes = {folder.name: _classes_in(folder) for folder in inside}
    named = len(positions(classes, class_names)) == len(classes)
    if not named and _holds_splits(top, classes):
        return _splits(top, list(classes), class_names)
    _check_classes(top, classes, named)
    roles = [role for part in top.relative_to(root).parts if (role := role_of(part))]
    if test_only or (roles and roles[-1] != "train"):
        return Layout({"test": top})
    return Layout({"train": top}, unsplit=not roles and role_of(root.name) != "train")


def _unwrapped(folder: Path, classes: Collection[str] = ()) -> Path:
    """Steps through folders that hold only one other, as archives leave them: `seg_test/seg_test/CLASS`."""
    inner = folder
    while len(inside := filled_subfolders(inner)) == 1 and not positions([inside[0].name], list(classes)):
        inner = inside[0]
        if role_of(inner.name) and filled_subfolders(inner):
            folder = inner
    return inner if inside else folder


def _classes_in(folder: Path, known: Collection[str] = ()) -> set[str]:
    folder = _unwrapped(folder, known)
    return set(annotations(folder).values()) or {class_name(each.name) for each in filled_subfolders(folder)}


def _holds_splits(top: Path, classes: dict[str, set[str]]) -> bool:
    """A name alone does not make a split, since `train` and `valid` are also classes."""
    roles = {name: role for name in classes if (role := role_of(name))}
    if not any(len(classes[name]) > 1 for name in roles):
        if "train" in roles.values() and len(set(roles.values())) > 1 and 2 * len(roles) > len(classes):
            raise InputError(f"In {top}, {listed(roles)} are not sorted into one subfolder for each class.")
        return False
    name, *more = roles
    others = {other: {other, *inside} for other, inside in classes.items() if other != name}
    shared = any(classes[name] & inside for inside in others.values())
    if not more and not shared and (len(others) > 1 or roles[name] == "val"):
        raise InputError(f"{top / name} may be a split, or a class like {listed(others)}. {_SETTLE}")
    return True


def _splits(top: Path, names: list[str], class_names: Sequence[str]) -> Layout:
    training = {name: _classes_in(top / name, class_names) for name in names if role_of(name) == "train"}
    labelled = [name for name, classes in training.items() if len(classes) > 1]
    known = list({*class_names}.union(*(training[name] for name in labelled)))
    for name in (name for name in names if name not in training):
        classes = _classes_in(top / name, known)  # one unknown folder, such as test/images, is no class
        if positions(classes, known) or (role_of(name) and len(classes) > 1):
            labelled.append(name)
    chosen, doubts = choose(labelled)
    folders = {split: _unwrapped(top / name, known) for split, name in chosen.items()}
    advice = "Rename the one that you mean to `{}`, or set --data.root to it."
    doubts = {split: f"In {top}, {doubt}. {advice.format(split)}" for split, doubt in doubts.items()}
    return Layout(folders, False, doubts, [name for name in names if name not in labelled])


def _check_classes(top: Path, classes: dict[str, set[str]], named: bool) -> None:
    """Refuses folders that seem to be splits under unknown names, or to hold their own splits."""
    shared = set.intersection(*classes.values()) if len(classes) > 1 else set()
    if len(shared) > 1 and any(map(role_of, shared)):
        raise InputError(f"Each class in {top} holds {listed(sorted(shared))}. Sort the pictures as SPLIT/CLASS/.")
    if len(shared) > 1 and not named:
        raise InputError(f"In {top}, the classes may be {listed(classes)}, or {listed(sorted(shared))}. {_SETTLE}")
