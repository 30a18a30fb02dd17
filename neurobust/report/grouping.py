"""Decides which runs are the same experiment at other seeds."""

from collections.abc import Sequence
from pathlib import PurePath

from neurobust.report.tables import Record


def grouped(records: Sequence[Record]) -> list[list[Record]]:
    """Repeats of one evaluation count once, and two checkpoints of one training run never share a group."""
    experiments: dict[str, dict[tuple[str, int], Record]] = {}
    for record in records:
        corruptions = [(row["kind"], row["severity"], row["images"]) for row in record["corruptions"]]
        points = [(name, point["at"]) for name, curve in record["curves"].items() for point in curve]
        key = f"{record['group']}{corruptions}{points}{record['model'].get('weights_in_use')}"
        runs = experiments.setdefault(key, {})
        runs.setdefault((record["model"]["weights"], record["seed"]), record)
    groups: dict[tuple[str, int], list[Record]] = {}
    for experiment, runs in experiments.items():
        met: dict[int, list[str]] = {}  # the weights seen under each training seed
        # By file name, so that each seed's best.ckpt meets the others' best.ckpt.
        for record in sorted(runs.values(), key=lambda run: PurePath(run["model"]["checkpoint"] or "").name):
            seed, weights = record["model"]["training_seed"], record["model"]["weights"]
            siblings = [] if seed is None else met.setdefault(seed, [])
            siblings += [] if weights in siblings else [weights]
            groups.setdefault((experiment, siblings.index(weights)), []).append(record)
    return list(groups.values())
