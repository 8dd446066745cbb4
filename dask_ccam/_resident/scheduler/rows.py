"""Resident data that is cut into ranges of rows, and can be made again from its source."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from dask.typing import Key

from dask_ccam import _tuning as tuning
from dask_ccam._compat.task_spec import GraphNode, Task, TaskRef
from dask_ccam._resident.scheduler.blocks import BlockGroup, BlockSet
from dask_ccam._resident.scheduler.jobs import DatasetContext, WriteJob
from dask_ccam._resident.scheduler.layout import WorkerSets
from dask_ccam._resident.shares import Holding
from dask_ccam._resident.spec import PlacingProgress


@dataclass(eq=False, kw_only=True)
class RowGroup(BlockGroup):
    """The blocks of some rows."""

    index: int
    rows: range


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

    def placed(self, group: int, blocks: Collection[Key]) -> None:
        """Release the inputs that no other group waits for, unless they are among its `blocks`."""
        if group in self._unplaced:
            self._unplaced.remove(group)
            self._readers.subtract(self.inputs[group])
            spent = [key for key in self.inputs[group] if not self._readers[key] and key not in blocks]
            self._store.release(self._owner, spent)


class RowBlocks(BlockSet[RowGroup]):
    """An encoding, or a set of replicas."""

    groups: list[RowGroup]

    def __init__(self, context: DatasetContext, spans: Iterable[range], source: SourceKeys | None) -> None:
        super().__init__(context)
        self.source = source
        self.groups = [RowGroup(index=index, rows=rows) for index, rows in enumerate(spans)]

    def advance(self, workers: WorkerSets, settled: bool) -> None:
        if self.source is None or self.source.attach():
            super().advance(workers, settled)

    def locate(self, groups: Iterable[int], workers: WorkerSets) -> list[Holding]:
        """Every block of these groups that can be reached, on its best holder."""
        return [
            Holding(min(held, key=workers.rank), group.index, index, group.code.piece_of(index))
            for group in map(self.groups.__getitem__, groups)
            for index, key in group.blocks.items()
            if group.code and (held := workers.responsive.intersection(self.context.store.holders(key)))
        ]

    def ref(self, group: int, index: int) -> TaskRef | Task:
        return self.as_block(self.groups[group], index, TaskRef(self.groups[group].blocks[index]))

    def as_block(self, group: RowGroup, index: int, stored: TaskRef) -> TaskRef | Task:
        """What gives a task that block, from the value that is stored for it."""
        return stored

    def phase(self) -> str:
        if any(group.lost for group in self.groups):
            return "lost"
        if any(group.coded and not self.is_whole(group) for group in self.groups):
            return "recomputing"
        return "" if all(group.coded for group in self.groups) else "encoding"

    def progress(self) -> PlacingProgress:
        return PlacingProgress(
            attached=self.source is not None and self.source.attach() and self.context.is_leased(),
            placed=sum(group.coded for group in self.groups),
            total=len(self.groups),
            loss=self.describe_loss(),
            error=next((group.error for group in self.groups if group.lost and group.error), None),
        )

    def describe_loss(self) -> str:
        if not (lost := [group for group in self.groups if group.lost]):
            return ""
        more = f" and {len(lost) - 5} more" * (len(lost) > 5)
        return (
            f"{self.context.name} has lost {', '.join(map(self._describe, lost[:5]))}{more}. "
            f"It was kept with redundancy={self.context.redundancy}, and Dask could not recompute its source."
        )

    def _describe(self, group: RowGroup) -> str:
        rows = f"rows {group.rows.start} to {group.rows.stop - 1}"
        if (code := group.code) is None:
            return f"{rows} (never placed)"
        return f"{rows} ({len(self.holders(group))} of {code.n} blocks left, {code.k} needed)"

    def _audit(self, workers: WorkerSets, settled: bool) -> None:
        super()._audit(workers, settled)
        if self.source and not workers.responsive:  # then no job would find this out
            for group in self.groups:
                group.lost |= not self.is_whole(group) and self.source.tasks(group.index) is None

    def _on_written(self, group: RowGroup, job: WriteJob) -> None:
        group.coded = True
        if self.source:
            self.source.placed(group.index, group.blocks.values())

    def _on_failed(self, group: RowGroup) -> None:
        group.error = group.error or (self.source.error(group.index) if self.source else None)
        # Rows that were placed once can be recomputed when there is room again.
        waits = bool(self.source and group.coded and group.shortage)
        group.lost = group.failures >= tuning.MAX_MISHAPS and not (self.is_whole(group) or waits)

    def _revive(self, group: RowGroup, job: WriteJob) -> bool:
        """Add to the job what it takes to compute the group's inputs. If nothing can, the group is lost."""
        assert self.source
        tasks = self.source.tasks(group.index)
        group.lost = tasks is None
        job.tasks.update(tasks or {})
        job.revives = True
        return tasks is not None
