"""Outputs that are never lost or half-written: new folders, and files that appear whole."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO

from neurobust.errors import InputError


def new_folder(wanted: str | Path) -> Path:
    """Creates `wanted`, or `wanted-2`, `wanted-3` and so on if it is taken."""
    wanted = Path(wanted).expanduser().resolve()
    numbered = (wanted.with_name(f"{wanted.name}-{number}") if number > 1 else wanted for number in count(1))
    try:
        wanted.parent.mkdir(parents=True, exist_ok=True)
        while True:
            with suppress(FileExistsError):
                (path := next(numbered)).mkdir()
                return path
    except OSError as error:
        raise InputError(f"Cannot create the folder {wanted}: {error}") from error


def empty_folder(wanted: str | Path) -> Path:
    """`wanted` if it is an empty folder, and otherwise a new one named after it."""
    path = Path(wanted).expanduser().resolve()
    return path if path.is_dir() and not any(path.iterdir()) else new_folder(path)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Opens a file that takes the place of `path` once the block has ended well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.partial")
    with partial.open("wb") as file:
        yield file
    partial.replace(path)
