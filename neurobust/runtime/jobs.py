"""Runs an evaluation's jobs: each under its own seed, shared among ranks, and saved as it ends."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from tqdm.auto import tqdm

from neurobust.runtime.clock import Clock, Stopped
from neurobust.runtime.seeds import derive_seed, seeded


class Store(Protocol):
    """Keeps finished jobs."""

    def get(self, key: str) -> dict[str, Any] | None: ...

    def put(self, key: str, record: dict[str, Any]) -> None: ...


@dataclass(frozen=True)
class Part:
    """A named part of a store, so that several `Work`s can share it."""

    store: Store
    name: str

    def get(self, key: str) -> dict[str, Any] | None:
        return self.store.get(f"{self.name}-{key}")

    def put(self, key: str, record: dict[str, Any]) -> None:
        self.store.put(f"{self.name}-{key}", record)


@cache
def _patient_group(world: Any) -> Any:
    """One job may outlast the half hour after which ranks give up on each other. A rank that dies still ends a wait."""
    return dist.new_group(backend="gloo", timeout=timedelta(days=20))


def from_every_rank(value: Any) -> list[Any]:
    """Each rank's value, which is plain data and CPU tensors. It waits for as long as the others work."""
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, _patient_group(dist.group.WORLD))
    return values


class Work:
    """A job's result depends on its name and number alone, so it can come from another rank or an earlier run.

    Attributes:
        spent: The `forward` and `backward` passes and `seconds` of all jobs so far, wherever they ran.
        store: Where finished jobs are kept, if anywhere. It must belong to these inputs alone.
    """

    def __init__(
        self,
        seed: int,
        device: torch.device,
        passes: Counter[str],
        distributed: bool = False,
        progress: bool = False,
        clock: Clock | None = None,
    ) -> None:
        self.seed, self.device, self._passes, self.clock = seed, device, passes, clock or Clock()
        self.rank, self.ranks = (dist.get_rank(), dist.get_world_size()) if distributed else (0, 1)
        self.progress, self.clock.alone = progress and self.rank == 0, self.ranks == 1
        self.store: Store | None = None
        self.spent = Counter(passes)
        self._calls = 0

    def stream[Job](self, name: str, run: Callable[[Job], Any], jobs: Sequence[Job]) -> Iterator[Any]:
        """The result of each job in turn, on every rank. Results are plain data and CPU tensors.

        When the clock stops a job, all ranks raise `Stopped` after the same result.
        """
        call = self._calls = self._calls + 1
        own_bar = self.progress and self.clock.bar is None
        for first in tqdm(range(0, len(jobs), self.ranks), name, leave=False, disable=not own_bar, delay=1):
            number = first + self.rank
            mine = self._run(f"{call}-{number}", name, number, run, jobs[number]) if number < len(jobs) else None
            records = [record for record in self.of_each_rank(mine) if record]
            for record in records:
                self.spent.update(record["spent"])
            for record in records:
                if "stopped" in record:
                    raise Stopped(record["stopped"])
                yield record["result"]

    def map[Job](self, name: str, run: Callable[[Job], Any], jobs: Sequence[Job]) -> list[Any]:
        """All that `stream` gives."""
        return list(self.stream(name, run, jobs))

    def rows(self, name: str, run: Callable[[Tensor], Sequence[Tensor]], batches: Sequence[Tensor]) -> list[Tensor]:
        """Joins results that are tensors with a row for each image of a batch.

        They are copied into place as they come. Small tensors kept from each job would pin the memory around them.
        """
        columns, start = list[Tensor](), 0
        for parts in self.stream(name, run, batches):
            columns = columns or [part.new_empty(sum(map(len, batches)), *part.shape[1:]) for part in parts]
            for column, part in zip(columns, parts, strict=True):
                column[start : start + len(part)] = part
            start += len(parts[0])
        return columns

    def once(self, name: str, run: Callable[[], Any]) -> Any:
        """One job."""
        return self.map(name, lambda _: run(), [None])[0]

    def agreed[Value](self, value: Value) -> Value:
        """The first rank's value, for a choice that rests on time and so could differ between ranks."""
        return self.of_each_rank(value)[0]

    def of_each_rank[Value](self, value: Value) -> list[Value]:
        return from_every_rank(value) if self.ranks > 1 else [value]

    def _run[Job](self, key: str, name: str, number: int, run: Callable[[Job], Any], job: Job) -> dict[str, Any]:
        if self.store and (saved := self.store.get(key)):
            return saved
        before, start, clock = Counter(self._passes), time.perf_counter(), self.clock
        with seeded(derive_seed(self.seed, name, number), self.device):
            try:
                clock.in_job = True
                clock.now_doing(name)
                record = {"result": run(job)}
            except Stopped as stop:
                record = {"stopped": stop.args[0]}
            except KeyboardInterrupt:
                if not clock.may_stop:
                    raise
                record = {"stopped": "interrupted"}
            finally:
                clock.in_job = False
        record["spent"] = {**(self._passes - before), "seconds": time.perf_counter() - start}
        if self.store and "result" in record:
            self.store.put(key, record)
        return record
