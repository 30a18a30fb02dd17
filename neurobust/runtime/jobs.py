"""Runs an evaluation's jobs: each under its own seed, shared among ranks, and saved as it ends."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch
import torch.distributed as dist
from tqdm.auto import tqdm

from neurobust.runtime.seeds import derive_seed, seeded

_Job = TypeVar("_Job")


class Store(Protocol):
    """Keeps finished jobs."""

    def get(self, key: str) -> dict[str, Any] | None: ...

    def put(self, key: str, record: dict[str, Any]) -> None: ...


class Work:
    """A job's result depends on its name and number alone, so it can come from another rank or an earlier run.

    Attributes:
        spent: The `forward` and `backward` passes and `seconds` of all jobs so far, wherever they ran.
        store: Where finished jobs are kept, if anywhere. It must belong to these inputs alone.
    """

    def __init__(
        self, seed: int, device: torch.device, passes: Counter[str], distributed: bool = False, progress: bool = False
    ) -> None:
        self.seed, self.device, self._passes = seed, device, passes
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
        self.progress = progress and self.rank == 0
        self.store: Store | None = None
        self.spent = passes.copy()
        self._calls = 0

    def map(self, name: str, run: Callable[[_Job], Any], jobs: Sequence[_Job]) -> list[Any]:
        """The result of each job, on every rank. Results are plain data and CPU tensors."""
        self._calls += 1
        share = tqdm(range(self.rank, len(jobs), self.ranks), name, leave=False, disable=not self.progress, delay=1)
        done = {number: self._run(name, number, run, jobs[number]) for number in share}
        if self.ranks > 1:
            shares: list[Any] = [None] * self.ranks
            dist.all_gather_object(shares, done)
            done = {number: record for records in shares for number, record in records.items()}
        for record in done.values():
            self.spent.update(record["spent"])
        return [done[number]["result"] for number in range(len(jobs))]

    def once(self, name: str, run: Callable[[], Any]) -> Any:
        """One job."""
        return self.map(name, lambda _: run(), [None])[0]

    def _run(self, name: str, number: int, run: Callable[[_Job], Any], job: _Job) -> dict[str, Any]:
        key = f"{self._calls}-{number}"
        if self.store and (saved := self.store.get(key)):
            return saved
        before, start = self._passes.copy(), time.perf_counter()
        with seeded(derive_seed(self.seed, name, number), self.device):
            result = run(job)
        record = {"result": result, "spent": {**(self._passes - before), "seconds": time.perf_counter() - start}}
        if self.store:
            self.store.put(key, record)
        return record
