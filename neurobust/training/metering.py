"""Counts what a training run costs."""

import time
from collections.abc import Mapping
from typing import Any

from neurobust.storage.checkpoints import COST


class Meter:
    """Adds up training images, and the wall and CPU seconds for which it runs.

    Args:
        earlier: A reading to go on from.
    """

    def __init__(self, earlier: Mapping[str, Any] | None = None) -> None:
        self._totals = {name: earlier[name] if earlier else 0 for name in ("images", "seconds", "cpu_seconds")}
        self._started: dict[str, float] = {}

    def start(self) -> None:
        self._started = _clocks()

    def stop(self) -> None:
        self._totals, self._started = self.reading(), {}

    def count(self, images: int) -> None:
        self._totals["images"] += images

    def reading(self) -> dict[str, Any]:
        """`images`, `seconds` and `cpu_seconds` so far."""
        now = _clocks()
        return self._totals | {name: self._totals[name] + now[name] - then for name, then in self._started.items()}


def _clocks() -> dict[str, float]:
    return {"seconds": time.perf_counter(), "cpu_seconds": time.process_time()}


def with_sources(cost: Mapping[str, Any] | None, sources: Mapping[str, Any]) -> dict[str, Any] | None:
    """A reading, and under `sources` those of the runs that it took weights from. None is unknown."""
    inherited = {
        name: with_sources(recipe.get(COST), recipe["sources"]) if isinstance(recipe, Mapping) else None
        for name, recipe in sources.items()
    }
    return None if cost is None else {**cost, "sources": inherited}


def without_costs(recipe: Any) -> Any:
    """What two seeds of one recipe have in common."""
    if not isinstance(recipe, dict):
        return recipe
    return {key: without_costs(value) for key, value in recipe.items() if key != COST}
