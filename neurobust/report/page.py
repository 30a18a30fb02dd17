"""A result is a list of sections, shown as one self-contained HTML page."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from html import escape
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, Self

import yaml
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup
from pydantic import ValidationError

from neurobust.errors import InputError
from neurobust.report.charts import Drawing
from neurobust.report.paths import without_absolute_paths
from neurobust.report.record import Estimate, FileRecord
from neurobust.report.tables import Row, Score, numeric_columns
from neurobust.storage.files import replacing

Contents = bytes | Callable[[BinaryIO], object]  # of a file, or what writes them
_CHART_FILE = re.compile(r"(run-\d+-)?(ranking|budget|least-change|steps|noise)(-\d+)?\.(pdf|svg)")


def _cell(value: object) -> object:
    """A figure and its interval may stand on two lines, but neither is broken."""
    if isinstance(value, Estimate | Score):
        figure, _, interval = str(value).partition(" (")
        return Markup('<span class="value">{}</span> <span class="interval">({}</span>').format(figure, interval)
    return "" if value is None else f"{value:,}" if isinstance(value, int) else value


def _yaml(settings: Mapping[str, Any]) -> str:
    return yaml.safe_dump(without_absolute_paths(settings), sort_keys=False, allow_unicode=True)


TEMPLATES = Environment(loader=PackageLoader("neurobust.report", "."), autoescape=True, undefined=StrictUndefined)
TEMPLATES.globals.update(cell=_cell, numeric_columns=numeric_columns, yaml=_yaml)


@dataclass(frozen=True)
class Section:
    """A heading and what stands under it. All text is escaped, unless it is `Markup`.

    Attributes:
        verdict: Its lines.
        facts: Values by name. None is left out.
        pictures: Each a caption and its base64 PNGs.
        folded: The table, listing or settings are hidden until this text is clicked.
        table: Its first column names each row, and its second should hold the main figure.
        terms: The meanings of the words that the section uses.
        level: That of the heading.
    """

    title: str
    lead: str = ""
    verdict: Sequence[str] = ()
    warnings: Sequence[str] = ()
    command: str = ""
    facts: Mapping[str, object] = field(default_factory=dict)
    pictures: Sequence[tuple[str, Sequence[str]]] = ()
    charts: Sequence[Drawing] = ()
    folded: str = ""
    table: Sequence[Row] = ()
    listing: str = ""
    settings: Mapping[str, Any] | None = None
    note: str = ""
    terms: Mapping[str, str] = field(default_factory=dict)
    level: int = 2


class Page(ABC):
    """Shows its sections in a notebook, and saves them. `kind` names its files."""

    kind: ClassVar[str] = "report"

    @abstractmethod
    def sections(self) -> Iterable[Section]:
        """The first gives the page its title."""

    def attached(self) -> Iterable[tuple[str, Sequence[Section]]]:
        """Further pages by anchor. They lie in the same file, so that no move can break a link to them."""
        return ()

    def _html(self) -> bytes:
        parts = {"sections": list(self.sections()), "attached": self.attached(), "kind": self.kind}
        text = TEMPLATES.get_template("page.html").render(parts)
        return text.encode(errors="replace")  # a name may hold bytes of a file name that are not UTF-8

    def _repr_html_(self) -> str:
        """In a frame, so that its style and the notebook's stay apart, and no `$` is read as maths."""
        text = self._html().decode().replace("<head>", '<head><base href="about:srcdoc">', 1)  # keeps links inside
        style = "width: 100%; height: 40rem; border: 0; resize: vertical"
        return f'<iframe sandbox title="report" style="{style}" srcdoc="{escape(text)}"></iframe>'

    @abstractmethod
    def _files(self) -> Iterator[tuple[str, Contents]]:
        """The files that stand beside the page, by name."""

    def _charts(self) -> Iterator[tuple[str, Contents]]:
        for prefix, sections in [("", self.sections()), *((f"{anchor}-", parts) for anchor, parts in self.attached())]:
            for chart in (chart for section in sections for chart in section.charts if chart.name):
                yield from ((f"charts/{prefix}{chart.name}.{kind}", file) for kind, file in chart.files().items())

    def save(self, folder: str | Path) -> Path:
        """Writes the page, its data and its charts there, and returns the path of the page.

        They take the place of any earlier ones only once all are written.
        """
        page, written = Path(folder, f"{self.kind}.html").expanduser(), set()
        with ExitStack() as stack:
            for name, contents in chain([(page.name, self._html())], self._files(), self._charts()):
                with stack.enter_context(replacing(page.parent / name)) as file:
                    if callable(contents):
                        contents(file)
                    else:
                        file.write(contents)
                written.add(page.parent / name)
        for chart in set(page.parent.glob("charts/*")) - written if self.kind == "report" else ():
            if _CHART_FILE.fullmatch(chart.name):  # of the page that this one has replaced
                chart.unlink()
        return page


@dataclass(repr=False, eq=False)
class RecordPage[Typed: FileRecord](Page):
    """A page that is made from one typed record alone, which it saves as JSON.

    Attributes:
        on_saved: Called once, after `save` has first written everything.
    """

    schema: ClassVar[Any]
    typed: Typed
    on_saved: Callable[[], object] | None = field(default=None, kw_only=True)

    @property
    def record(self) -> dict[str, Any]:
        """A copy of everything in the JSON file, as plain data."""
        return self.typed.model_dump(by_alias=True)

    def _files(self) -> Iterator[tuple[str, Contents]]:
        yield f"{self.kind}.json", json.dumps(self.record, indent=1).encode()

    def save(self, folder: str | Path) -> Path:
        page = super().save(folder)
        finish, self.on_saved = self.on_saved, None
        if finish:
            finish()
        return page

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
