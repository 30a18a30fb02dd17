"""Reads a versioned JSON record."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from neurobust.errors import InputError


def read_record(path: str | Path, title: str, newest: int, use: Callable[[dict[str, Any]], object]) -> dict[str, Any]:
    """The record in a file or a folder. The title's last word names the file, and `use` must fail on a bad field."""
    kind = title.split()[-1]
    path = Path(path).expanduser()
    path = path / f"{kind}.json" if path.is_dir() else path
    try:
        record = json.loads(path.read_bytes())
        if record["format_version"] > newest:
            raise InputError(f"{path} has {kind} format {record['format_version']}. Upgrade neurobust to read it.")
        use(record)
    except InputError:
        raise
    except Exception as error:  # a bad field fails in whatever arithmetic, formatting or template meets it
        raise InputError(f"{path} is not a whole {title}: {type(error).__name__}: {error}") from error
    return record
