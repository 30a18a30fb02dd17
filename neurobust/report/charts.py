"""Charts and small pictures that a page holds as text. Matplotlib is imported on first use, and needs no display."""

import base64
import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from neurobust.report.tables import one_line

COLOURS = ("#2f76e0", "#d9730d", "#8e9bb0", "#1f9d6b", "#c2408f", "#a08c00")  # each shows on white and on black
_STYLE = {"svg.fonttype": "none", "svg.hashsalt": "neurobust", "text.parse_math": False, "font.size": 9}
_MOST_LABELS, _LARGEST_SIDE = 20, 128


def new_figure(width: float, height: float) -> Any:
    """Of that size in inches."""
    from matplotlib.figure import Figure

    return Figure((width, height), dpi=110, layout="constrained")


def draw_line(axes: Any, number: int, at: Any, values: Any, *band: Any, label: str | None = None) -> None:
    """A line in the colour of its number. Behind it is the band between lows and highs, if those follow the values."""
    rounds, colour = divmod(number, len(COLOURS))
    style = ("o" if len(at) <= _MOST_LABELS else "") + ("-", "--", ":")[rounds % 3]
    axes.plot(at, values, style, color=COLOURS[colour], markersize=4, label=label, clip_on=False)
    if band:
        axes.fill_between(at, *map(np.asarray, band), color=COLOURS[colour], alpha=0.2, linewidth=0)


@dataclass(frozen=True)
class Chart:
    """Lines or bars, which a page shows as inline SVG. Names stay text.

    Attributes:
        label: Of the horizontal axis.
        series: Each a name and its points: (x, y), or (x, y, low, high). For bars, x names the group.
        limits: Of the vertical axis, in which 1 is 100%. None is an axis of plain numbers that fits them.
    """

    title: str
    label: str
    series: Sequence[tuple[str, Sequence[Sequence[Any]]]]
    bars: bool = False
    limits: tuple[float | None, float | None] | None = (0, 1)

    def __html__(self) -> str:
        import matplotlib.style

        file = io.StringIO()
        with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(Glyph|does not support)")  # the browser draws the text, in its fonts
            figure = new_figure(9.8 if self.bars else 3.2, 2.4)
            self._draw(figure.subplots())
            metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
            figure.savefig(file, format="svg", transparent=True, metadata=metadata)
        return "<svg" + file.getvalue().partition("<svg")[2]

    def _draw(self, axes: Any) -> None:
        axes.set(title=one_line(self.title), xlabel=one_line(self.label), frame_on=False, axisbelow=True)
        axes.grid(axis="y" if self.bars else "both", color=COLOURS[2], alpha=0.3)
        axes.tick_params(length=0)
        for number, (_, points) in enumerate(self.series):
            at, *values = zip(*points, strict=True)
            if self.bars:
                width, places = 0.8 / len(self.series), range(len(at))
                axes.bar([x - 0.4 + width * (number + 0.5) for x in places], *values, width, color=COLOURS[number])
                axes.set_xticks(*([places, [one_line(x)[:12] for x in at]] if len(at) <= _MOST_LABELS else [[]]))
            else:
                draw_line(axes, number, at, *values)
        if self.limits:
            axes.set_ylim(self.limits)
            axes.yaxis.set_major_formatter(lambda y, _: f"{100 * y:z.4g}%")


def as_png(image: Tensor, resampling: Image.Resampling = Image.Resampling.BICUBIC) -> str:
    """A (C, H, W) image in [0, 1] as a base64 PNG: RGB if it has three channels, and otherwise their mean."""
    pixels = image.permute(1, 2, 0) if len(image) == 3 else image.mean(0)
    picture, file = Image.fromarray((255 * pixels).round().byte().numpy()), io.BytesIO()
    picture.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE), resampling)
    picture.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
