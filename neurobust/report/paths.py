"""Keeps absolute paths out of reports. They name their owner, and lead nowhere on another machine."""

import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path, PurePath, PureWindowsPath
from typing import Any

from neurobust.runtime.settings import describe

_ROOT = r"(?:/(?=[^\s/])|[A-Za-z]:[\\/]|\\\\(?=\w))"
# The whole text or the value of an option, which may hold spaces. Or else a path in quotes, or one among other words.
_ABSOLUTE = re.compile(
    rf"(?P<before>^|^[\w.+-]+=){_ROOT}.*"
    rf"|(?P<quote>[\"']){_ROOT}[^\"']*"
    rf"|(?P<sign>[\s=,(\[{{]){_ROOT}(?!\d+\b(?!/))[^\s\"',)\]}}]*"  # "8 /255" is no path
)


def without_absolute_paths(value: Any, folder: PurePath | None = None) -> Any:
    """Copies text, or nested lists and dicts. A path in `folder` becomes relative, and any other its last part."""

    def shortened(found: re.Match[str]) -> str:
        before = found["before"] or found["quote"] or found["sign"] or ""
        text = found[0].removeprefix(before)
        if folder is not None and PurePath(text).is_relative_to(folder):
            return before + PurePath(text).relative_to(folder).as_posix()
        return before + PureWindowsPath(text).name  # which splits at either slash

    if isinstance(value, dict):
        return {key: without_absolute_paths(item, folder) for key, item in value.items()}
    if isinstance(value, list):
        return [without_absolute_paths(item, folder) for item in value]
    return _ABSOLUTE.sub(shortened, value) if isinstance(value, str) else value


def portable(value: Any) -> Any:
    """Its description for a record, with paths relative to the current folder."""
    return without_absolute_paths(describe(value), Path.cwd())


def file_names(sources: Sequence[str | PurePath | None]) -> list[str | None]:
    """Absolute ones start below the folder that holds them all, so that no two become the same."""
    names = [None if source is None else str(source) for source in sources]
    absolute = {name: PurePath(name) for name in names if name and PurePath(name).is_absolute()}
    levels = zip(*(path.parent.parts for path in absolute.values()), strict=False)
    shared = len(list(takewhile(lambda parts: len(set(parts)) == 1, levels)))
    return ["/".join(absolute[name].parts[max(shared, 1) :]) if name in absolute else name for name in names]
