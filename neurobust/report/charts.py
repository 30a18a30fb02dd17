"""Charts and small pictures that a page holds as text. Matplotlib is imported on first use, and needs no display."""

import base64
import io
import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from PIL import Image
from torch import Tensor

from neurobust.report.tables import one_line

COLOURS = ("#2f76e0", "#d9730d", "#8e9bb0", "#1f9d6b", "#c2408f", "#a08c00")  # each shows on white and on black
Ticks = Literal["plain", "whole", "levels"]  # levels are 255ths
_LINES = ("solid", "dashed", "dotted")
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "neurobust", "text.parse_math": False, "font.size": 9}
_STYLE |= {"pdf.fonttype": 42}  # many publishers refuse the default, Type 3
_NO_METADATA = {"svg": ("Creator", "Date", "Format", "Type"), "pdf": ("Creator", "Producer", "CreationDate")}
_MOST_LABELS, _LARGEST_SIDE, _LONGEST_NAME = 20, 128, 44


def new_figure(width: float, height: float) -> Any:
    """Of that size in inches."""
    from matplotlib.figure import Figure

    return Figure((width, height), dpi=110, layout="constrained")


def _look(number: int) -> tuple[str, str]:
    """The colour and the style of the line of that number."""
    rounds, colour = divmod(number, len(COLOURS))
    return COLOURS[colour], _LINES[rounds % len(_LINES)]


def draw_line(
    axes: Any, number: int, at: Any, values: Any, *band: Any, label: str | None = None, stairs: bool = False
) -> None:
    """A line in the colour of its number. Behind it is the band between lows and highs, if those follow the values."""
    (colour, line), marker = _look(number), "o" if len(at) <= _MOST_LABELS and not stairs else ""
    look = {"color": colour, "linestyle": line, "marker": marker, "drawstyle": "steps-post" if stairs else "default"}
    axes.plot(at, values, markersize=4, label=label, clip_on=False, **look)
    if band:
        step = "post" if stairs else None
        axes.fill_between(at, *map(np.asarray, band), color=colour, alpha=0.2, linewidth=0, step=step)


def _shortened(name: object) -> str:
    """Cut in the middle, as names that are alike often differ at the end."""
    text, half = one_line(name), _LONGEST_NAME // 2
    return text if len(text) <= _LONGEST_NAME else f"{text[: half - 1]}…{text[-half:]}"


def _round_ticks(axis: Any, kind: Ticks, bins: int = 5) -> None:
    from matplotlib.ticker import MaxNLocator

    if kind == "levels":
        low, high = (255 * end for end in axis.get_view_interval())
        step = 2 ** np.ceil(np.log2(max(high, 1e-3) / 5))
        levels = np.arange(np.ceil(max(low, 0) / step), high // step + 1) * step
        axis.set_ticks(levels / 255, [f"{level:g}/255" if level else "0" for level in levels])
    else:
        axis.set_major_locator(MaxNLocator(bins, steps=[1, 2, 5, 10], integer=kind == "whole"))


class Drawing(ABC):
    """What a page shows as inline SVG, with its key beneath as text. Names stay text.

    Attributes:
        series: Each a name and its data.
        name: Of its files, if it is saved by itself too.
    """

    series: Sequence[tuple[str, Sequence[Any]]]
    name: str

    @property
    def wide(self) -> bool:
        """Whether it takes the whole width of a page."""
        return False

    @property
    @abstractmethod
    def description(self) -> str:
        """For those who cannot see it."""

    @abstractmethod
    def _size(self) -> tuple[float, float]:
        """In inches."""

    @abstractmethod
    def _draw(self, axes: Any) -> None: ...

    def _look(self, number: int) -> tuple[str, str]:
        return _look(number)

    def key(self) -> list[tuple[str, str, str]]:
        """The name, colour and line style of each series that has a name."""
        return [(name, *self._look(number)) for number, (name, _) in enumerate(self.series) if name]

    def __html__(self) -> str:
        return "<svg" + self.files(["svg"], alone=False)["svg"].decode().partition("<svg")[2]

    def files(self, formats: Sequence[str] = ("pdf", "svg"), alone: bool = True) -> dict[str, bytes]:
        """Its file in each format. One that stands alone holds its key."""
        import matplotlib.style

        key, (width, height), files = self.key() if alone else [], self._size(), {}
        columns = 2 if all(len(name) <= 18 for name, *_ in key) else 1
        with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(Glyph|does not support)")  # a viewer draws an SVG's text itself
            width = max([width, *(0.7 + 0.075 * len(_shortened(name)) for name, *_ in key)])
            figure = new_figure(width, height + 0.19 * -(-len(key) // columns))
            axes = figure.subplots()
            axes.set(frame_on=False, axisbelow=True)
            axes.tick_params(length=0)
            self._draw(axes)
            if key:
                lines = [axes.plot([], [], color=colour, linestyle=line)[0] for _, colour, line in key]
                legend = figure.legend(lines, "." * len(key), loc="outside lower center", ncols=columns, frameon=False)
                for text, (name, *_) in zip(legend.get_texts(), key, strict=True):
                    text.set_text(_shortened(name))  # a label that starts with _ would be dropped
            for part in figure.findobj():  # the charts of a page would share clip paths, and a hidden one clips nothing
                part.set_clip_path(None)
                part.set_clip_box(None)
            for kind in formats:
                file = io.BytesIO()
                figure.savefig(file, format=kind, transparent=not alone, metadata=dict.fromkeys(_NO_METADATA[kind]))
                figure.set_layout_engine("none")  # the first has settled it
                files[kind] = file.getvalue()
        return files


@dataclass(frozen=True)
class Chart(Drawing):
    """Lines or bars.

    Attributes:
        label: Of the horizontal axis.
        series: Each a name and its points: (x, y), or (x, y, low, high). For bars, x names the group.
        limits: Of the vertical axis, in which 1 is 100%. None is an axis of plain numbers that fits them.
        ticks: Of the horizontal axis.
        stairs: Each value holds until the next point.
    """

    title: str
    label: str
    series: Sequence[tuple[str, Sequence[Sequence[Any]]]]
    bars: bool = False
    limits: tuple[float | None, float | None] | None = (0, 1)
    name: str = ""
    ticks: Ticks = "plain"
    stairs: bool = False

    @property
    def wide(self) -> bool:
        return self.bars

    @property
    def description(self) -> str:
        return f"{self.title} against {self.label}" if self.label else self.title

    def _size(self) -> tuple[float, float]:
        return 9.8 if self.bars else 3.2, 2.4

    def _draw(self, axes: Any) -> None:
        axes.set(title=one_line(self.title), xlabel=one_line(self.label))
        axes.grid(axis="y" if self.bars else "both", color=COLOURS[2], alpha=0.3)
        for number, (_, points) in enumerate(self.series):
            at, *values = zip(*points, strict=True)
            if self.bars:
                width, places = 0.8 / len(self.series), range(len(at))
                axes.bar([x - 0.4 + width * (number + 0.5) for x in places], *values, width, color=COLOURS[number])
                axes.set_xticks(*([places, [one_line(x)[:12] for x in at]] if len(at) <= _MOST_LABELS else [[]]))
            else:
                draw_line(axes, number, at, *values, stairs=self.stairs)
        if not self.bars:
            _round_ticks(axes.xaxis, self.ticks)
        _round_ticks(axes.yaxis, "plain")
        if self.limits:
            axes.set_ylim(self.limits)
            axes.yaxis.set_major_formatter(lambda y, _: f"{100 * y:z.4g}%")


@dataclass(frozen=True)
class Intervals(Drawing):
    """A row for each name, with a dot and its interval for each series, whose data are `Score`s."""

    label: str
    names: Sequence[str]
    series: Sequence[tuple[str, Sequence[Any]]]
    name: str = ""

    @property
    def description(self) -> str:
        return f"Each model's {self.label}, with its 95% interval"

    def _size(self) -> tuple[float, float]:
        return 3.6, 0.55 + 0.44 * len(self.names)

    def _look(self, number: int) -> tuple[str, str]:
        return COLOURS[2 * number], "solid"

    def _draw(self, axes: Any) -> None:
        axes.set(xlabel=one_line(self.label), xlim=(0, 100), ylim=(len(self.names) - 0.55, -0.55), yticks=[])
        axes.grid(axis="x", color=COLOURS[2], alpha=0.3)
        axes.xaxis.set_major_formatter("{x:.0f}%")
        _round_ticks(axes.xaxis, "plain")
        for row, name in enumerate(self.names):
            axes.text(0, row - 0.14, _shortened(name), in_layout=False)
            axes.axhline(row + 0.45, color=COLOURS[2], alpha=0.3, linewidth=0.8)
        for number, (_, scores) in reversed(list(enumerate(self.series))):
            rows, colour = np.arange(len(scores)) + 0.08 + 0.16 * number, self._look(number)[0]
            axes.hlines(rows, [each.low for each in scores], [each.high for each in scores], color=colour)
            axes.plot([each.mean for each in scores], rows, "os"[number], color=colour, markersize=4.5)


def as_png(image: Tensor, resampling: Image.Resampling = Image.Resampling.BICUBIC) -> str:
    """A (C, H, W) image in [0, 1] as a base64 PNG: RGB if it has three channels, and otherwise their mean."""
    pixels = image.permute(1, 2, 0) if len(image) == 3 else image.mean(0)
    picture, file = Image.fromarray((255 * pixels).round().byte().numpy()), io.BytesIO()
    picture.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE), resampling)
    picture.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
