"""Draws an AKOrN's dynamics."""

import math
from pathlib import Path
from typing import Any

from neurobust.report.charts import COLOURS, draw_line, new_figure
from neurobust.storage.files import replacing
from opl.dynamics import NEARBY_STATE, Dynamics


def _layer_panels(layers: int, title: str, label: str) -> tuple[Any, Any]:
    figure = new_figure(max(3 * layers, 6) + 0.5, 3.8)
    panels = figure.subplots(1, layers, sharey=True, squeeze=False)[0]
    figure.suptitle(title)
    panels[0].set_ylabel(label)
    for layer, panel in enumerate(panels, 1):
        panel.set(title=f"layer {layer}", xlabel="steps taken")
        panel.locator_params(axis="x", integer=True, min_n_ticks=1)
        panel.grid(alpha=0.3)
    return figure, panels


def phases(dynamics: Dynamics, index: int = 0) -> Any:
    """For one image, a row for each layer: one channel pair's phase at each step, then the phases of all."""
    layers, steps = len(dynamics.phases), dynamics.phases[0].shape[1]
    figure = new_figure(1.7 * (steps + 3.2), 1.8 * layers + 0.6)
    grid = figure.subplots(layers, steps + 2, squeeze=False, width_ratios=[1] * (steps + 1) + [1.6])
    image = dynamics.images[index]
    grid[0, 0].imshow(image.permute(1, 2, 0) if len(image) == 3 else image.mean(0), cmap="gray", vmin=0, vmax=1)
    for layer, (row, angles) in enumerate(zip(grid, (each[index] for each in dynamics.phases), strict=True)):
        row[0].axis("off")
        for step, panel in enumerate(row[1:-1]):
            shown = panel.imshow(angles[step, 0], cmap="twilight", vmin=-math.pi, vmax=math.pi, interpolation="none")
            panel.set(xticks=[], yticks=[], title="" if layer else f"step {step}" if step else "on entry")
        row[1].set_ylabel(f"layer {layer + 1}")
        for step, name, colour in ((0, "on entry", COLOURS[2]), (-1, "last step", COLOURS[0])):
            values = angles[step].flatten().numpy()
            row[-1].hist(values, bins=36, range=(-math.pi, math.pi), histtype="step", color=colour, label=name)
        row[-1].set(yticks=[], xticks=[-math.pi, 0, math.pi], xticklabels=[r"$-\pi$", "0", r"$\pi$"])
    grid[0, -1].set_title("phases of all pairs")
    grid[0, -1].legend(fontsize="small", loc="lower center", ncols=2, columnspacing=0.8, handlelength=1)
    bar = figure.colorbar(shown, ax=grid[:, -2], shrink=0.6)
    bar.set_ticks([-math.pi, 0, math.pi], labels=[r"$-\pi$", "0", r"$\pi$"])
    figure.suptitle("Phase of the first channel pair, by position")
    return figure


def energy(dynamics: Dynamics) -> Any:
    """The energy before each step, by layer."""
    title = f"Energy: mean and range over {len(dynamics.images)} images"
    figure, panels = _layer_panels(len(dynamics.phases), title, "energy per oscillator")
    for layer, (panel, mean) in enumerate(zip(panels, dynamics.figures()["energy"], strict=True)):
        draw_line(panel, 0, range(len(mean)), mean, *dynamics.energies[:, layer].aminmax(dim=0))
    return figure


def divergence(dynamics: Dynamics) -> Any:
    """The distance from runs that began a little differently, by layer and step."""
    title = f"Distance from a second run: geometric mean and range over {len(dynamics.images)} images"
    figure, panels = _layer_panels(len(dynamics.phases), title, "RMS distance per oscillator")
    means = dynamics.figures()["distance"]
    for layer, panel in enumerate(panels):
        for number, (name, values) in enumerate(dynamics.distances.items()):
            mean, band = means[name][layer], values[:, layer].aminmax(dim=0)
            draw_line(panel, number, range(len(mean)), mean, *band, label=None if layer else f"from {name}")
        panel.axhline(math.sqrt(2), color="black", linestyle=":", label=None if layer else "unrelated")
        panel.set_yscale("log", nonpositive="mask")
        panel.set(title=rf"layer {layer + 1}: $\times${dynamics.growth[layer]:.2f} a step")
    figure.legend(loc="outside lower center", ncols=4, frameon=False, title=f"The factor is for {NEARBY_STATE}.")
    return figure


def save(dynamics: Dynamics, folder: str | Path) -> list[Path]:
    """Writes `phases.png`, `energy.png` and `divergence.png` there."""
    paths = []
    for draw in (phases, energy, divergence):
        paths.append(Path(folder).expanduser() / f"{draw.__name__}.png")
        with replacing(paths[-1]) as file:
            draw(dynamics).savefig(file, format="png")
    return paths
