"""The result of one study, and its page."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from neurobust.report import page
from neurobust.report.inline import framed
from neurobust.report.reading import read_record
from neurobust.report.tables import as_text
from neurobust.storage.files import replacing
from pcdefense.study import tables

FORMAT_VERSION = 1


def _render(record: dict[str, Any]) -> str:
    return page.fill("pcdefense.study", "study.html", r=record, tables=tables)


@dataclass(repr=False, eq=False)
class StudyReport:
    """A study's figures.

    Attributes:
        record: Everything in `study.json`. The page is made from it alone.
    """

    record: dict[str, Any]

    def __repr__(self) -> str:
        return as_text(tables.defences(self.record))

    def _repr_html_(self) -> str:
        return framed(_render(self.record))

    def save(self, folder: str | Path) -> Path:
        """Writes `study.json` and `study.html` there, in place of any earlier ones.

        Returns:
            The path of the page.
        """
        folder = Path(folder).expanduser()
        with replacing(folder / "study.json") as file:
            file.write(json.dumps(self.record, indent=1).encode())
        with replacing(folder / "study.html") as file:
            file.write(_render(self.record).encode())
        return folder / "study.html"

    @classmethod
    def load(cls, path: str | Path) -> "StudyReport":
        """Reads a `study.json`, or the one in a folder."""
        return cls(read_record(path, "study", FORMAT_VERSION, lambda record: (_render(record), repr(cls(record)))))
