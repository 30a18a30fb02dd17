"""A study's figures by name, counted as the paper counts them."""

from collections.abc import Iterator, Sequence

from neurobust.papers import Measured
from pcdefense.study.record import CARLINI, CONFIDENT, Counts, Share, StudyRecord

OTHERS = "others"  # FGSM, BIM and PGD together
PHASES = {"attacked": "classifier's errors", "own": "purifier's own errors", "purified": "errors after purifying"}


def figures_of(study: StudyRecord) -> dict[str, Measured]:
    """Percentages, and each attack's milliseconds for one attempt. A share of no examples is left out."""
    bare, defended, *_ = study.defences
    whole = {"classifier's accuracy": bare.clean, "purifier's own accuracy": study.own_accuracy}
    whole["accuracy after purifying"] = defended.clean
    figures = {name: Measured(100 * each.value, study.data.images) for name, each in whole.items() if each}
    for run in defended.adaptive:
        figures[f"adaptive accuracy, {run.threat.split()[0]}"] = Measured(
            100 * run.accuracy.value, study.adaptive_images
        )
    for name, rows, shares in _shares(study):
        if total := sum(share.of for share in shares):
            figures[name] = Measured(100 * sum(share.count for share in shares) / total, rows[0].images)
    for attack in dict.fromkeys(row.attack for row in study.attacks):
        rows = [row for row in study.attacks if row.attack == attack]
        seconds = sum(row.cost.seconds for row in rows) / sum(row.attempts for row in rows)
        figures[f"{attack}, time"] = Measured(1000 * seconds, sum(row.images for row in rows))
    return figures


def _shares(study: StudyRecord) -> Iterator[tuple[str, Sequence[Counts], list[Share]]]:
    pooled: dict[str, list[Counts]] = {}
    for row in study.attacks:
        pooled.setdefault(f"{row.attack if row.attack in (CARLINI, CONFIDENT) else OTHERS}, {row.group}", []).append(
            row
        )
    for title, rows in pooled.items():
        for phase in rows[0].misclassified:
            yield f"{title}: {PHASES[phase]}", rows, [row.misclassified[phase] for row in rows]
        yield f"{title}: purifier is right", rows, [row.own for row in rows if row.own]
        yield f"{title}: restored", rows, [row.restored[study.purifier] for row in rows]
        yield f"{title}: restored, of all errors", rows, [row.restored_of_all_errors for row in rows]
