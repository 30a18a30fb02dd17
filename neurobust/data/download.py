"""Fetches published files that are missing."""

import hashlib
import shutil
import tarfile
import tempfile
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

from tqdm import tqdm

from neurobust.errors import InputError

_TIMEOUT = 20  # seconds without an answer


@dataclass(frozen=True)
class Download:
    """A published file, and its checksum where one is known."""

    url: str
    md5: str | None = None

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def fetch(title: str, downloads: Sequence[Download], folder: Path) -> None:
    """Downloads into `folder` the files that it lacks. A file appears there only when it is whole."""
    missing = [download for download in downloads if not (folder / download.name).is_file()]
    try:
        for download in missing:
            with urllib.request.urlopen(download.url, timeout=_TIMEOUT) as response:
                folder.mkdir(parents=True, exist_ok=True)
                size = int(response.headers.get("Content-Length", 0))
                with tempfile.TemporaryDirectory(dir=folder) as scratch:
                    partial = Path(scratch, download.name)
                    with partial.open("wb") as file, tqdm.wrapattr(file, "write", size, desc=download.name) as counted:
                        shutil.copyfileobj(response, counted)
                    if partial.stat().st_size < size or download.md5 not in (None, _md5(partial)):
                        raise OSError(f"{download.name} arrived damaged")
                    partial.replace(folder / download.name)
    except (OSError, HTTPException) as error:
        raise InputError(
            f"{title} is not in {folder} and could not be downloaded ({error}). Set --data.root to the folder "
            f"that has it, or put these files in {folder}:\n" + "\n".join(f"  {download.url}" for download in missing)
        ) from error


def unpack(title: str, archive: Download, folder: Path, names: Sequence[str]) -> None:
    """Makes sure that `folder` has the named files, from a tar archive beside it that holds a folder of that name."""
    missing = [name for name in names if not (folder / name).is_file()]
    if not missing:
        return
    fetch(f"{title} ({folder.name}/{missing[0]})", [archive], folder.parent)
    path = folder.parent / archive.name
    try:
        with tarfile.open(path) as tar, tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            folder.mkdir(exist_ok=True)
            for name in missing:
                tar.extract(f"{folder.name}/{name}", scratch, filter="data")
                Path(scratch, folder.name, name).replace(folder / name)
    except (OSError, EOFError, KeyError, tarfile.TarError) as error:
        raise InputError(f"{path} cannot be unpacked ({error}). Delete it to have it downloaded again.") from error


def _md5(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "md5").hexdigest()
