"""Follows single examples from the clean image, through the attack, to the end of purification."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from neurobust.report.charts import as_png
from pcdefense.study.examples import NO_DEFENCE, Bench, Examples
from pcdefense.study.record import Panel, Story

_RESTORED, _NOT_RESTORED = 3, 1
_POINTS_OF_THE_ATTACK = 21


def of(bench: Bench, examples: Examples, class_names: Sequence[str]) -> list[dict[str, Any]]:
    """Figures 3, 12, 18 and 19 for the first examples that are restored and that are not, each of another image.

    Each is a `Story` as plain data, as the result of a job must be.
    """
    restored, chosen = examples.right_behind(bench.name), list[int]()
    for kind, count in ((restored, _RESTORED), (~restored, _NOT_RESTORED)):
        for _ in range(count):
            unused = ~torch.isin(examples.origins, examples.origins[chosen])
            chosen += torch.where(examples.turned & kind & unused)[0][:1].tolist()
    return [_follow(bench, examples, row, class_names).model_dump() for row in chosen]


@torch.no_grad()
def _follow(bench: Bench, examples: Examples, row: int, class_names: Sequence[str]) -> Story:
    clean = bench.context.take(examples.origins[row : row + 1])[0]
    attacked = examples.images[row : row + 1].to(clean)
    label, mistaken = int(examples.labels[row]), int(examples.verdicts.attacked[row])

    def probabilities(images: Tensor) -> Tensor:
        return bench.context.target.logits(images)[0].softmax(1).nan_to_num(0)

    def panel(title: str, image: Tensor, seen: Tensor | None = None) -> Panel:
        probability, top = (probabilities(image)[0] if seen is None else seen).max(0)
        return Panel(title=title, image=as_png(image[0].cpu()), answer=class_names[int(top)], p=probability.item())

    def curves(at: Tensor, seen: Tensor) -> dict[str, list[float]]:
        return {"at": at.tolist(), "label": seen[:, label].tolist(), "mistaken": seen[:, mistaken].tolist()}

    trace = bench.purifier.trace(torch.cat([clean, attacked]))
    times, path = trace.times[trace.times >= 0], trace.images[trace.times >= 0, 1]
    released, shares = probabilities(path), torch.linspace(0, 1, _POINTS_OF_THE_ATTACK).to(clean)
    crossings = torch.where(released.argmax(1) == label)[0][:1].tolist()
    energy = None
    if trace.energies is not None:
        energy = dict(zip(("at", "clean", "attacked"), [trace.times.tolist(), *trace.energies.T.tolist()], strict=True))
    baselines = [(name, defence) for name, defence in bench.defences.items() if name not in (NO_DEFENCE, bench.name)]
    return Story(
        index=int(examples.origins[row]),
        label=class_names[label],
        mistaken=class_names[mistaken],
        restored=bool(examples.right_behind(bench.name)[row]),
        panels=[
            panel("clean", clean),
            panel("clean, purified", trace.images[-1, :1]),
            panel("attacked", attacked),
            *(panel(f"cut off at {times[k]:.3g}", path[k : k + 1], released[k]) for k in crossings),
            panel("purified", path[-1:], released[-1]),
        ],
        baselines=[panel(name, defence(attacked)) for name, defence in baselines],
        attack=curves(shares, probabilities(clean.lerp(attacked, shares.view(-1, 1, 1, 1)))),
        release=curves(times, released),
        energy=energy,
    )
