"""Tables, and their text formats. Users' names stay text in each."""

import csv
import io
import re
import statistics
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from neurobust.report.record import Estimate
from neurobust.storage.files import replacing

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}"}
_LATEX |= {"`": r"\textasciigrave{}"} | {char: "\\" + char for char in "&%$#_{}"}
# Control characters, line separators, overrides of the writing direction, and bytes of a file name that are not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]+")
# Where a spreadsheet would start a formula, full-width signs included. In many locales it splits cells at semicolons.
_FORMULA = re.compile(r"(?:^|(?<=;))(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")
_FIGURE = re.compile(r"(<[^>]*>|< |-)*\d")
_NORM = re.compile(r"^L(inf|1|2)(?= \d)")
_INDICES = {"inf": r"\infty", "1": "1", "2": "2"}


class Spread(NamedTuple):
    """A mean over runs, in percent, and the sample standard deviation if there are several."""

    mean: float
    deviation: float | None

    def __str__(self) -> str:
        return f"{self.mean:.1f}" + ("" if self.deviation is None else f" ± {self.deviation:.1f}")


class Score(NamedTuple):
    """A `Spread` with the 95% interval of its mean over images."""

    mean: float
    deviation: float | None
    low: float
    high: float

    @property
    def spread(self) -> Spread:
        return Spread(self.mean, self.deviation)

    @property
    def interval(self) -> str:
        return f"{self.low:.1f} to {self.high:.1f}"

    def __str__(self) -> str:
        return f"{self.spread} ({self.interval})"


class Rounded(NamedTuple):
    """A number as it is shown. CSV holds the exact one."""

    exact: float
    text: str

    def __str__(self) -> str:
        return self.text


Row = Mapping[str, object]


def spread(fractions: Iterable[float | None]) -> Spread | None:
    """Over those that were measured, if any was."""
    values = [100 * each for each in fractions if each is not None]
    return Spread(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None) if values else None


def score(fractions: Iterable[float | None], images: int) -> Score | None:
    """The same for shares of so many images. Further runs on the same images do not narrow the interval."""
    if (mean := spread(fractions)) is None:
        return None
    estimate = Estimate.of(min(mean.mean / 100, 1), images)
    return Score(*mean, 100 * estimate.low, 100 * estimate.high)


def numeric_columns(rows: Sequence[Row]) -> set[str]:
    """Those after the first that hold figures."""
    return {key for key in list(rows[0])[1:] if any(_FIGURE.match(one_line(row.get(key))) for row in rows)}


def without_empty_columns(rows: Sequence[Row]) -> list[Row]:
    return [{key: row[key] for key in row if any(other[key] is not None for other in rows)} for row in rows]


def images_counted(count: int) -> str:
    return "1 image" if count == 1 else f"{count:,} images"


def one_line(value: object) -> str:
    """As text that can neither break a line nor steer a terminal."""
    return "" if value is None else _UNPRINTABLE.sub(" ", str(value))


def paragraph(text: str) -> str:
    """Wrapped for a terminal."""
    return textwrap.fill(one_line(text), 100, break_on_hyphens=False)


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


def as_latex(rows: Sequence[Row], headings: Sequence[str] | None = None) -> str:
    """A booktabs `tabular`. Given a heading for each row, it puts one above each run of rows that share it."""

    def escaped(value: object) -> str:
        if isinstance(value, Score):
            return rf"{escaped(value.spread)} {{\scriptsize ({value.low:.1f}--{value.high:.1f})}}"
        return re.sub("-(?=-)", "-{}", one_line(value).translate(str.maketrans(_LATEX)))  # or two become a dash

    def line(cells: Iterable[object]) -> str:
        return " & ".join(map(escaped, cells)) + r" \\"

    numeric, body = numeric_columns(rows), []
    for number, row in enumerate(rows):
        if headings and (number == 0 or headings[number] != headings[number - 1]):
            text = _NORM.sub(lambda norm: rf"$\ell_{{{_INDICES[norm[1]]}}}$", escaped(headings[number]))
            body += [r"\midrule"] * (number > 0) + [rf"\multicolumn{{{len(row)}}}{{l}}{{\emph{{{text}}}}} \\"]
        body.append(line(row.values()))
    start = r"\begin{tabular}{" + "".join("r" if key in numeric else "l" for key in rows[0]) + "}"
    intervals = any(isinstance(value, Score) for row in rows for value in row.values())
    comment = r"% Needs \usepackage{booktabs}." + " In brackets are 95% Wilson intervals over images." * intervals
    head = [comment, start, r"\toprule", line(rows[0]), r"\midrule"]
    return "\n".join([*head, *body, r"\bottomrule", r"\end{tabular}", ""])


def as_csv(rows: Sequence[Row]) -> str:
    """Each part of a figure gets a column. A name that a spreadsheet would run gets an apostrophe in front."""
    scored = {key for row in rows for key, value in row.items() if isinstance(value, Score)}
    flat = []
    for row in rows:
        cells: dict[str, Any] = {}
        for key, value in row.items():
            if key.endswith("%"):
                parts = [key, f"{key} deviation", *([f"{key} low", f"{key} high"] if key in scored else [])]
                cells |= zip_longest(parts, value if isinstance(value, Spread | Score) else ())
            elif isinstance(value, str):
                cells[key] = _FORMULA.sub("'", one_line(value))
            else:
                cells[key] = value.exact if isinstance(value, Rounded) else value
        flat.append(cells)
    file = io.StringIO()
    csv.writer(file).writerows(_cells(flat))
    return file.getvalue()


def save(rows: Sequence[Row], stem: Path) -> None:
    """Writes the table to that path with `.md`, `.csv` and `.tex` added."""
    for suffix, render in (("md", as_markdown), ("csv", as_csv), ("tex", as_latex)):
        with replacing(stem.with_name(f"{stem.name}.{suffix}")) as file:
            file.write(render(rows).encode())
