"""Data that the workers hold in redundant blocks, and the loop that keeps it whole."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from dask.typing import Key

from dask_ccam._codes.storage_code import StripeCode
from dask_ccam._compat.task_spec import GraphNode
from dask_ccam._resident.scheduler.jobs import Job, Site
from dask_ccam._resident.scheduler.layout import Workers, spare_workers

_ATTEMPTS = 4  # at computing a unit from its source
_LONGEST_PAUSE = 60.0


@dataclass(eq=False)
class Unit:
    """A stripe or a partition: rows that are stored, read and repaired together."""

    rows: range
    code: StripeCode | None = None  # None until it is first placed
    blocks: dict[int, Key] = field(default_factory=dict)
    job: Job | None = None
    next_code: StripeCode | None = None  # that of the job's blocks
    failures: int = 0
    aborts: int = 0  # a job may itself make a worker fall silent, so each gets more time than the last
    retry_at: float = 0.0
    lost: bool = False
    error: dict[str, Any] | None = None


class Source:
    """The keys that the units come from. They are held until placed, and later only their lineage is."""

    def __init__(self, site: Site, inputs: Sequence[Sequence[Key]]) -> None:
        self._site = site
        self._inputs = inputs
        self._unplaced = set(range(len(inputs)))
        self._readers = Counter(key for keys in inputs for key in keys)
        self._lineage: dict[Key, GraphNode] | None = None

    def attach(self) -> bool:
        """Whether the client's graph has arrived."""
        store = self._site.store
        if self._lineage is None and all(map(store.has, self._readers)):
            self._lineage = store.lineage(self._readers)
            store.hold(self._site.owner, self._readers)
        return self._lineage is not None

    def tasks(self, unit: int) -> dict[Key, GraphNode] | None:
        """What the scheduler needs to compute that unit's inputs, or None if they are gone for good."""
        return self._site.store.revive(self._inputs[unit], self._lineage or {})

    def error(self, unit: int) -> dict[str, Any] | None:
        return next(filter(None, map(self._site.store.error, self._inputs[unit])), None)

    def placed(self, unit: int) -> None:
        if unit in self._unplaced:
            self._unplaced.remove(unit)
            self._readers.subtract(self._inputs[unit])
            self._site.store.release(
                self._site.owner, [k for k in self._inputs[unit] if not self._readers[k]]
            )


class Holding(ABC):
    def __init__(self, site: Site, spans: Iterable[range], source: Source | None) -> None:
        self.site = site
        self.units = [Unit(rows) for rows in spans]
        self.source = source

    @abstractmethod
    def _start_jobs(self, workers: Workers, settled: bool) -> None: ...

    def advance(self, workers: Workers, settled: bool) -> None:
        """Collect finished jobs and start new ones. `settled`: no worker has come or gone lately."""
        if self.source is None or self.source.attach():
            for index, unit in enumerate(self.units):
                self._collect(index, unit, workers)
            self._start_jobs(workers, settled)

    def holders(self, unit: Unit) -> dict[int, list[str]]:
        """Who has each of the unit's stored blocks that still exist."""
        found = {i: self.site.store.holders(key) for i, key in unit.blocks.items()}
        return {i: held for i, held in found.items() if held and unit.code and i < unit.code.n}

    def is_whole(self, unit: Unit) -> bool:
        return unit.code is not None and len(self.holders(unit)) >= unit.code.k

    def spare(self, workers: Workers) -> int:
        return min(spare_workers(self.holders(u), u.code.k, workers) if u.code else -1 for u in self.units)

    def keys(self) -> Iterator[Key]:
        for unit in self.units:
            yield from unit.blocks.values()

    def close(self) -> None:
        for unit in self.units:
            if unit.job:
                unit.job.cancel()
                unit.job = None
        self.site.store.release(self.site.owner, list(self.keys()))

    def _idle_units(self) -> Iterator[tuple[int, Unit]]:
        now = monotonic()
        return ((i, u) for i, u in enumerate(self.units) if not (u.job or u.lost or now < u.retry_at))

    def _revive(self, index: int, job: Job) -> bool:
        """Add to the job what it takes to compute the unit's inputs. If nothing can, the unit is lost."""
        assert self.source
        tasks = self.source.tasks(index)
        self.units[index].lost = tasks is None
        job.tasks.update(tasks or {})
        return tasks is not None

    def _start(self, unit: Unit, job: Job, code: StripeCode) -> None:
        unit.job, unit.next_code = job, code
        job.start()

    def _drop(self, unit: Unit, indices: Iterable[int]) -> None:
        self.site.store.release(
            self.site.owner, [unit.blocks.pop(i) for i in list(indices) if i in unit.blocks]
        )

    def _collect(self, index: int, unit: Unit, workers: Workers) -> None:
        if (job := unit.job) is None:
            return
        if job.is_complete():
            written = job.keep()
            self._drop(unit, written if unit.next_code == unit.code else unit.blocks)
            unit.blocks |= written
            unit.code, unit.job, unit.error = unit.next_code, None, None
            unit.failures = unit.aborts = 0
            if self.source:
                self.source.placed(index)
        elif job.is_held_up(workers, patience=2.0**unit.aborts) or job.failed:
            job.cancel()
            unit.job = None
            unit.aborts += not job.failed
            if job.failed:
                unit.failures += 1
                unit.error = job.error or (self.source.error(index) if self.source else None)
                unit.retry_at = monotonic() + min(_LONGEST_PAUSE, 0.02 * 2 ** min(unit.failures, 20))
                unit.lost = unit.failures >= _ATTEMPTS and not self.is_whole(unit)
