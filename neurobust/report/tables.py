"""Tables, and their text formats. Users' names stay text in each."""

import csv
import io
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from neurobust.storage.files import replacing

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
_LATEX |= {"`": r"\textasciigrave{}"} | {char: "\\" + char for char in "&%$#_{}"}
# Control characters, line separators, overrides of the writing direction, and bytes of a file name that are not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]+")
# Where a spreadsheet would start a formula, full-width signs included. In many locales it splits cells at semicolons.
_FORMULA = re.compile(r"(?:^|(?<=;))(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")


class Spread(NamedTuple):
    """A mean over runs, in percent, and the sample standard deviation if there are several."""

    mean: float
    deviation: float | None

    def __str__(self) -> str:
        return f"{self.mean:.1f}" + ("" if self.deviation is None else f" ± {self.deviation:.1f}")


Row = Mapping[str, object]


def spread(fractions: Iterable[float | None]) -> Spread | None:
    """Over those that were measured, if any was."""
    values = [100 * each for each in fractions if each is not None]
    return Spread(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None) if values else None


def without_empty_columns(rows: Sequence[Row]) -> list[Row]:
    return [{key: row[key] for key in row if any(other[key] is not None for other in rows)} for row in rows]


def one_line(value: object) -> str:
    """As text that can neither break a line nor steer a terminal."""
    return "" if value is None else _UNPRINTABLE.sub(" ", str(value))


def _cells(rows: Sequence[Row]) -> list[list[str]]:
    """The header and the rows as text."""
    return [[one_line(value) for value in line] for line in (rows[0], *(row.values() for row in rows))]


def as_text(rows: Sequence[Row]) -> str:
    cells = _cells(rows)
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def as_markdown(rows: Sequence[Row]) -> str:
    cells = [[re.sub(r"[\\`*_\[\]<>|&~$!:@]|(?<=www)\.", r"\\\g<0>", cell) for cell in line] for line in _cells(rows)]
    cells.insert(1, ["---"] * len(cells[0]))
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def as_latex(rows: Sequence[Row]) -> str:
    def escaped(cell: str) -> str:
        return re.sub("-(?=-)", "-{}", cell.translate(str.maketrans(_LATEX)))  # two hyphens would become a dash

    lines = [" & ".join(map(escaped, line)) + r" \\" for line in _cells(rows)]
    start = r"\begin{tabular}{" + "l" * len(rows[0]) + "}"
    return "\n".join([start, r"\hline", lines[0], r"\hline", *lines[1:], r"\hline", r"\end{tabular}", ""])


def as_csv(rows: Sequence[Row]) -> str:
    """Means and deviations get a column each. A name that a spreadsheet would run gets an apostrophe in front."""
    flat = []
    for row in rows:
        cells: dict[str, Any] = {}
        for key, value in row.items():
            if key.endswith("%"):
                cells[key], cells[f"{key} deviation"] = value if isinstance(value, Spread) else (None, None)
            else:
                cells[key] = _FORMULA.sub("'", one_line(value)) if isinstance(value, str) else value
        flat.append(cells)
    file = io.StringIO()
    csv.writer(file).writerows(_cells(flat))
    return file.getvalue()


def save(rows: Sequence[Row], stem: Path) -> None:
    """Writes the table to that path with `.md`, `.csv` and `.tex` added."""
    for suffix, render in (("md", as_markdown), ("csv", as_csv), ("tex", as_latex)):
        with replacing(stem.with_name(f"{stem.name}.{suffix}")) as file:
            file.write(render(rows).encode())
