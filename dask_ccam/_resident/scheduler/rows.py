"""Resident data that is cut into ranges of rows, and can be made again from its source."""

from __future__ import annotations

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dask.typing import Key

from dask_ccam._clock import monotonic
from dask_ccam._compat.task_spec import GraphNode
from dask_ccam._resident.scheduler.blocks import ATTEMPTS, BlockGroup, BlockSet
from dask_ccam._resident.scheduler.jobs import DatasetContext, WriteJob
from dask_ccam._resident.scheduler.layout import WorkerSets, spare_domains


@dataclass(eq=False, kw_only=True)
class RowGroup(BlockGroup):
    """The blocks of some rows."""

    rows: range
    lost: bool = False


class SourceKeys:
    """The keys that the groups come from. They are held until placed, and later only their lineage is."""

    def __init__(self, context: DatasetContext, inputs: Sequence[Sequence[Key]]) -> None:
        self.inputs = inputs
        self._store, self._owner = context.store, context.owner
        self._unplaced = set(range(len(inputs)))
        self._all_readers = Counter(key for keys in inputs for key in keys)
        self._readers = self._all_readers.copy()  # that are still to be placed
        self._lineage: dict[Key, GraphNode] | None = None

    def readers(self, key: Key) -> int:
        return self._all_readers[key]

    def attach(self) -> bool:
        """Whether the client's graph has arrived."""
        if self._lineage is None and all(map(self._store.has, self._readers)):
            self._lineage = self._store.lineage(self._readers)
            self._store.hold(self._owner, self._readers)
        return self._lineage is not None

    def tasks(self, group: int) -> dict[Key, GraphNode] | None:
        """What the scheduler needs to compute that group's inputs, or None if they are gone for good."""
        return self._store.revive(self.inputs[group], self._lineage or {})

    def error(self, group: int) -> dict[str, Any] | None:
        return next(filter(None, map(self._store.error, self.inputs[group])), None)

    def placed(self, group: int) -> None:
        if group in self._unplaced:
            self._unplaced.remove(group)
            self._readers.subtract(self.inputs[group])
            self._store.release(self._owner, [key for key in self.inputs[group] if not self._readers[key]])


class RowBlocks(BlockSet[RowGroup]):
    """An encoding, or a set of replicas."""

    def __init__(self, context: DatasetContext, spans: Iterable[range], source: SourceKeys | None) -> None:
        super().__init__(context)
        self.source = source
        self._groups = [RowGroup(rows=rows) for rows in spans]

    @property
    def groups(self) -> list[RowGroup]:
        return self._groups

    @abstractmethod
    def _start_jobs(self, workers: WorkerSets, settled: bool) -> None: ...

    def advance(self, workers: WorkerSets, settled: bool) -> None:
        source = self.source
        if source and not source.attach():
            return
        for index, group in enumerate(self.groups):
            job = group.job
            if self._collect(group, workers):
                if source:
                    source.placed(index)
            elif job and job.failed:
                group.error = group.error or (source.error(index) if source else None)
                # Rows that were placed once can be recomputed when there is room again.
                waits = bool(source and group.code and group.shortage)
                group.lost = group.failures >= ATTEMPTS and not (self.is_whole(group) or waits)
            # With no worker left, no job would find this out.
            if source and not (workers.responsive or group.lost or self.is_whole(group)):
                group.lost = source.tasks(index) is None
        self._start_jobs(workers, settled)

    def spare(self, workers: WorkerSets) -> int:
        return min(spare_domains(self.holders(g), g.code.k, workers) if g.code else -1 for g in self.groups)

    def close(self) -> None:
        for group in self.groups:
            if group.job:
                group.job.cancel()
                group.job = None
        self.context.store.release(self.context.owner, list(self.keys()))

    def _idle_groups(self) -> Iterator[tuple[int, RowGroup]]:
        now = monotonic()
        return ((i, g) for i, g in enumerate(self.groups) if not (g.job or g.lost or now < g.retry_at))

    def _revive(self, index: int, job: WriteJob) -> bool:
        """Add to the job what it takes to compute the group's inputs. If nothing can, the group is lost."""
        assert self.source
        tasks = self.source.tasks(index)
        self.groups[index].lost = tasks is None
        job.tasks.update(tasks or {})
        job.revives = True
        return tasks is not None
