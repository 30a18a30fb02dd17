"""A result is a list of sections, shown as one self-contained HTML page."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined
from pydantic import ValidationError

from neurobust.errors import InputError
from neurobust.report.charts import COLOURS, Chart
from neurobust.report.record import FileRecord
from neurobust.report.tables import Row
from neurobust.storage.files import replacing

TEMPLATES = Environment(loader=PackageLoader("neurobust.report", "."), autoescape=True, undefined=StrictUndefined)
TEMPLATES.globals.update(colours=COLOURS, yaml=yaml.safe_dump)
_Typed = TypeVar("_Typed", bound=FileRecord)


@dataclass(frozen=True)
class Section:
    """A heading and what stands under it, in the order of these fields. All text is escaped, unless it is `Markup`.

    Attributes:
        verdict: Its lines.
        pictures: Each a caption and its base64 PNGs.
        folded: The table or settings are hidden until this text is clicked.
        level: That of the heading.
    """

    title: str
    lead: str = ""
    verdict: Sequence[str] = ()
    warnings: Sequence[str] = ()
    pictures: Sequence[tuple[str, Sequence[str]]] = ()
    charts: Sequence[Chart] = ()
    folded: str = ""
    table: Sequence[Row] = ()
    settings: Mapping[str, Any] | None = None
    note: str = ""
    level: int = 2
    anchor: str = ""


class Page(ABC):
    """Shows its sections in a notebook, and saves them. `kind` names its files."""

    kind: ClassVar[str] = "report"

    @abstractmethod
    def sections(self) -> Iterable[Section]:
        """The first gives the page its title."""

    def _html(self) -> bytes:
        text = TEMPLATES.get_template("page.html").render(sections=list(self.sections()), kind=self.kind)
        return text.encode(errors="replace")  # a name may hold bytes of a file name that are not UTF-8

    def _repr_html_(self) -> str:
        """In a frame, so that its style and the notebook's stay apart, and no `$` is read as maths."""
        text = self._html().decode().replace("<head>", '<head><base href="about:srcdoc">', 1)  # keeps links inside
        style = "width: 100%; height: 40rem; border: 0; resize: vertical"
        return f'<iframe sandbox title="report" style="{style}" srcdoc="{escape(text)}"></iframe>'

    @abstractmethod
    def _save_data(self, folder: Path) -> None:
        """Writes the files that stand beside the page."""

    def save(self, folder: str | Path) -> Path:
        """Writes the page and its data there, in place of any earlier ones, and returns the path of the page."""
        path = Path(folder, f"{self.kind}.html").expanduser()
        with replacing(path) as file:
            file.write(self._html())
            file.flush()  # so that a full disk stops it before any earlier file is replaced
            self._save_data(path.parent)
        return path


@dataclass(repr=False, eq=False)
class RecordPage(Page, Generic[_Typed]):
    """A page that is made from one typed record alone, which it saves as JSON."""

    schema: ClassVar[Any]
    typed: _Typed

    @property
    def record(self) -> dict[str, Any]:
        """A copy of everything in the JSON file, as plain data."""
        return self.typed.model_dump(by_alias=True)

    def _save_data(self, folder: Path) -> None:
        with replacing(folder / f"{self.kind}.json") as file:
            file.write(json.dumps(self.record, indent=1).encode())

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Reads a JSON file that any release saved, or the one in a folder."""
        path, newest = Path(path).expanduser(), cls.schema.model_fields["format_version"].default
        path = path / f"{cls.kind}.json" if path.is_dir() else path
        try:
            stored = json.loads(path.read_bytes())
            if stored["format_version"] <= newest:
                cls.schema.upgrade(stored)
                loaded = cls(cls.schema.model_validate(stored | {"format_version": newest}))
                list(loaded.sections())  # fails where fields of the right types do not fit each other
                return loaded
        except Exception as error:
            first = error.errors()[0] if isinstance(error, ValidationError) else None
            reason = f"{first['loc']}: {first['msg']}" if first else f"{type(error).__name__}: {error}"
            raise InputError(f"{path} is not a whole neurobust {cls.kind}: {reason}") from error
        raise InputError(f"{path} has {cls.kind} format {stored['format_version']}. Upgrade neurobust to read it.")
