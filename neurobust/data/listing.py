"""Lists the pictures in folders of classes, without opening any."""

import os
import warnings
from collections.abc import Iterator
from pathlib import Path

from neurobust.data.classes import class_name, listed
from neurobust.data.formats import reading
from neurobust.data.pictures import SUFFIXES
from neurobust.errors import InputError

_OTHER_PICTURES = (".heic", ".heif", ".jp2", ".jxl", ".dng", ".cr2", ".nef", ".arw", ".dcm", ".svg", ".psd", ".eps")
# What Linux, macOS, Windows and a Synology drive leave behind.
_HIDDEN = (".", "lost+found", "__macosx", "$recycle.bin", "system volume information", "@eadir", "#recycle")


def _entries(folder: str | Path) -> Iterator[os.DirEntry[str]]:
    """What a folder holds, but for hidden names and links that lead back to it."""
    with reading(Path(folder)), os.scandir(folder) as entries:
        for entry in entries:
            circular = entry.is_symlink() and Path(folder).resolve().is_relative_to(os.path.realpath(entry))
            if not circular and not entry.name.lower().startswith(_HIDDEN):
                yield entry


def _files(folder: str | Path) -> Iterator[str]:
    for entry in _entries(folder):
        yield from _files(entry.path) if entry.is_dir() else [entry.path]


def _is_picture(path: str) -> bool:
    return path.lower().endswith(SUFFIXES)


def _subfolders(folder: Path) -> list[Path]:
    return sorted(Path(entry) for entry in _entries(folder) if entry.is_dir())


def filled_subfolders(folder: Path) -> list[Path]:
    """Those with a picture at any depth, sorted."""
    return [each for each in _subfolders(folder) if any(map(_is_picture, _files(each)))]


def annotations(folder: Path) -> dict[str, str]:
    """The class of each file name, if the folder lists them as Tiny-ImageNet's `val` does."""
    if not (path := folder / "val_annotations.txt").is_file():
        return {}
    with reading(path):
        rows = [line.split() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
        return {row[0]: class_name(row[1]) for row in rows}


def find_pictures(folder: Path) -> list[tuple[str, str]]:
    """Each picture's class and path, in a fixed order. Warns of what may be missing."""
    found: list[tuple[str, str]] = []
    unread, empty, directories = [], [], _subfolders(folder)
    for directory in directories:
        files = sorted(_files(directory), key=lambda path: path.split(os.sep))  # noqa: PTH206  # a Path each is slow
        unread += [path for path in files if path.lower().endswith(_OTHER_PICTURES)]
        name, paths = class_name(directory.name), list(filter(_is_picture, files))
        found += [(name, path) for path in paths]
        empty += [] if paths else [directory.name]
    if unread:
        message = f"Pictures in formats that are not read: {len(unread)}, such as {unread[0]}. Convert them to PNG."
        warnings.warn(message, stacklevel=2)
    if not found:
        raise InputError(f"{folder} has no pictures in subfolders. It needs one subfolder for each class.")
    if empty:
        warnings.warn(f"{folder} has no pictures in {listed(empty)}.", stacklevel=2)
    if loose := sorted(entry.name for entry in _entries(folder) if _is_picture(entry.name) and entry.is_file()):
        warnings.warn(f"{folder} has pictures in no class, which are not read: {listed(loose)}.", stacklevel=2)
    if classes := annotations(folder):
        with reading(folder / "val_annotations.txt"):
            return [(classes[Path(path).name], path) for _, path in found]
    _refuse_copies(directories)
    return found


def _refuse_copies(directories: list[Path]) -> None:
    """Many archives hold the whole set once more, in a folder that would count as one more class."""
    names = {directory.name for directory in directories}
    for directory in directories:
        others = names - {directory.name}
        if len(inside := others & {each.name for each in _subfolders(directory)}) > max(1, len(others) / 2):
            raise InputError(
                f"{directory} holds the classes beside it ({listed(sorted(inside))}), and so is no class itself. "
                "Move it away, or set --data.root to it."
            )
