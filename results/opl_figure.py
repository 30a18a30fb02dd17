"""The figure of what the paper's protocol reports and what the audit leaves, from the records in results/cifar10."""

from pathlib import Path

from opl_runs import V2
from opl_tables import FAMILY, audited, by_protocol, clean, rescored, signal_share

from neurobust.report.charts import COLOURS, draw_line, new_figure

_LINES = (  # each with the number of its colour
    ("clean", clean, 2),
    ("the paper's protocol", by_protocol, 1),
    ("its images scored afresh", rescored, 3),
    ("the audit", audited, 0),
)
_STAR = {"marker": "*", "markersize": 11, "linestyle": ""}  # for the model outside the family


def save(path: Path) -> None:
    figure = new_figure(7.5, 4.2)
    axes, shares = figure.subplots(), [signal_share(model) for model in FAMILY]
    for name, figure_of, number in _LINES:
        values, *band = zip(*((each.value, each.low, each.high) for each in map(figure_of, FAMILY)), strict=True)
        draw_line(axes, number, shares, values, *(() if figure_of is rescored else band), label=name)
        axes.plot(signal_share(V2), figure_of(V2).value, color=COLOURS[number], clip_on=False, **_STAR)
    axes.plot([], [], color="black", label=V2, **_STAR)
    axes.set(
        xscale="log", ylim=(0, 1), ylabel="accuracy on CIFAR-10", xlabel="signal share (more chaotic to the right)"
    )
    axes.secondary_xaxis("top").set_xticks(shares, list(FAMILY.values()), fontsize="small")
    axes.invert_xaxis()
    axes.yaxis.set_major_formatter("{x:.0%}")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=5, frameon=False, fontsize="small")
    figure.savefig(path, metadata={"Software": None})
