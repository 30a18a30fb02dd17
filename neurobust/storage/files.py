"""Outputs that are never lost or half-written: folders that no other run uses, and files that appear whole."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

from neurobust.errors import InputError

_PAUSES = (0.01, 0.1, 0.5, 1, 3)  # seconds


def numbered(wanted: str | Path) -> Iterator[Path]:
    """`wanted`, `wanted-2`, `wanted-3` and so on."""
    wanted = Path(wanted).expanduser().resolve()
    return (wanted.with_name(f"{wanted.name}-{number}") if number > 1 else wanted for number in count(1))


def new_folder(wanted: str | Path) -> Path:
    """Creates the first of the `numbered` folders that is not there yet."""
    paths = numbered(wanted)
    try:
        Path(wanted).expanduser().resolve().parent.mkdir(parents=True, exist_ok=True)
        while True:
            with suppress(FileExistsError):
                (path := next(paths)).mkdir()
                return path
    except OSError as error:
        raise InputError(f"Cannot create the folder {wanted}: {error}") from error


@contextmanager
def empty_folder(wanted: str | Path) -> Iterator[Path]:
    """The first of the `numbered` folders that is empty or new. No other process gets it before the block ends."""
    for path in numbered(wanted):
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            path.mkdir(exist_ok=True)
            if not any(path.iterdir()):
                (path / ".in-use").touch(exist_ok=False)
                break
    try:
        yield path
    finally:
        (path / ".in-use").unlink(missing_ok=True)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Opens a file that takes the place of `path` once the block has ended well, and otherwise leaves nothing."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{path.name}.{uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as file:
            yield file
        _move_over(partial, path)
    except OSError as error:
        error.filename = str(path)  # a failed write names no file
        raise
    finally:
        partial.unlink(missing_ok=True)


def _move_over(source: Path, target: Path) -> None:
    """Windows refuses while either file is open, as a virus scanner or another reader has it for a moment."""
    for pause in _PAUSES:
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(pause)
    source.replace(target)
