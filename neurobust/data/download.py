"""Fetches published files that are missing."""

import hashlib
import tarfile
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from pathlib import Path

import requests
from requests.adapters import HTTPAdapter
from tqdm import tqdm
from urllib3.exceptions import HTTPError
from urllib3.util import Retry

from neurobust.errors import InputError

_TIMEOUT = 20  # seconds without an answer
_RETRY = Retry(total=4, backoff_factor=0.5, status_forcelist=(408, 429, 500, 502, 503, 504))


@dataclass(frozen=True)
class Download:
    """A published file, and its checksum."""

    url: str
    md5: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def fetch(title: str, downloads: Sequence[Download], folder: Path) -> None:
    """Downloads into `folder` the files that it lacks. A file gets its name only when it is whole."""
    missing = [download for download in downloads if not (folder / download.name).is_file()]
    try:
        for download in missing:
            _download(download, folder / download.name)
    except (OSError, HTTPError) as error:
        raise InputError(
            f"{title} is not in {folder} and could not be downloaded ({error}). Run this again to go on, set "
            f"--data.root to the folder that has it, or put these files in {folder}:\n"
            + "\n".join(f"  {download.url}" for download in missing)
        ) from error


def _download(download: Download, path: Path) -> None:
    partial, retry = path.with_name(f"{path.name}.partial"), _RETRY
    with requests.Session() as session:
        session.mount(download.url, HTTPAdapter(max_retries=_RETRY))  # for failures before the body begins
        while True:
            start = _size(partial)
            try:
                _receive(session, download.url, partial, start)
                break
            except HTTPError as error:  # the body broke off; only attempts that bring nothing count
                retry = _RETRY if _size(partial) > start else retry.increment("GET", download.url, error=error)
                retry.sleep()
    if path.is_file():  # another run has finished it meanwhile
        return
    with suppress(FileNotFoundError):  # or finishes it just now
        if _md5(partial) != download.md5:
            partial.unlink()
            raise OSError(f"{download.name} arrived damaged")
        partial.replace(path)


def _receive(session: requests.Session, url: str, partial: Path, start: int) -> None:
    headers = {"Range": f"bytes={start}-", "Accept-Encoding": "identity"}
    with session.get(url, headers=headers, stream=True, timeout=_TIMEOUT) as response:
        if start and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # nothing is left
            return
        response.raise_for_status()
        start = start if response.status_code == HTTPStatus.PARTIAL_CONTENT else 0
        total = start + int(response.headers.get("Content-Length", 0))
        partial.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
        # Each byte goes to its own place, so two runs that fetch one file write the same thing.
        with (
            partial.open("r+b") as file,
            tqdm(desc=partial.stem, initial=start, total=total, unit="B", unit_scale=True) as bar,
        ):
            file.seek(start)
            for chunk in response.raw.stream(decode_content=False):
                bar.update(file.write(chunk))


def _size(path: Path) -> int:
    return path.stat().st_size if path.is_file() else 0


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
