"""The encoding of a persisted matrix: its row chunks serve as the plain blocks, and only the mixes are new.

The chunks stay those of their own data set, which moves and rebuilds them. A chunk that has once left memory
may come back with other contents, so it is not used again, and a repair writes a block in its place.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from dask.typing import Key

from dask_ccam._codes.storage_code import StripeCode, stripe_code
from dask_ccam._compat.task_spec import Task, TaskRef
from dask_ccam._resident.scheduler.chunks import PersistedChunk, PersistedChunks
from dask_ccam._resident.scheduler.encoding import Encoding
from dask_ccam._resident.scheduler.jobs import DatasetContext, WriteJob
from dask_ccam._resident.scheduler.layout import WorkerSets, distinct_homes, plan_stripe
from dask_ccam._resident.scheduler.rows import RowGroup, SourceKeys
from dask_ccam._resident.spec import CodedSpec
from dask_ccam._resident.worker import chunk_as_block


class BorrowingEncoding(Encoding):
    """Piece j of a stripe is the stripe's j-th chunk."""

    source: SourceKeys

    def __init__(self, context: DatasetContext, spec: CodedSpec, chunks: PersistedChunks) -> None:
        super().__init__(context, spec, spec.view, SourceKeys(context, spec.stripe_inputs()))
        self._chunks = chunks
        self._group_of = {key: group for group in self.groups for key in self.source.inputs[group.index]}
        self._arranged = False
        chunks.borrowers.append(self)
        for key in self._group_of:
            self._digest(key)

    def as_block(self, group: RowGroup, index: int, stored: TaskRef) -> TaskRef | Task:
        if group.blocks[index] not in self._group_of:
            return stored
        return Task(None, chunk_as_block, stored, index, self.view.dtype, self._digest(group.blocks[index]))

    def _digest(self, key: Key) -> int | None:
        chunk = self._chunks.by_key.get(key)
        return self._chunks.versions.watch(chunk.ts) if chunk else None

    def own_keys(self) -> Iterable[Key]:
        return (key for key in self.keys() if key not in self._group_of)

    def close(self) -> None:
        self._chunks.borrowers.remove(self)
        super().close()

    def relies_on(self, key: Key, worker: str) -> bool:
        """Whether this replica keeps a stripe spread. The chunk's own data set may have moved it."""
        if (group := self._group_of.get(key)) is None:
            return False
        holders, workers = self.holders(group), self.context.store.workers()
        without = {
            i: [w for w in held if (group.blocks[i], w) != (key, worker)] for i, held in holders.items()
        }
        return len(distinct_homes(without, workers)) < len(distinct_homes(holders, workers))

    def give_back(self, key: Key) -> None:
        if group := self._group_of.get(key):
            if not group.coded:
                self._cancel(group)
            self._drop(group, [i for i, block in group.blocks.items() if block == key])
            self.review(group)

    def _pieces(self, group: RowGroup) -> dict[int, PersistedChunk]:
        found = map(self._chunks.by_key.get, self.source.inputs[group.index])
        return {j: chunk for j, chunk in enumerate(found) if chunk}

    def _apart(self, group: RowGroup, workers: WorkerSets) -> dict[int, str]:
        """The homes of the most chunks that lie in different domains."""
        holders, pieces = self.context.store.holders, self._pieces(group)
        at_home = {j: [c.home] for j, c in pieces.items() if c.home and c.home in holders(c.key)}
        return distinct_homes(at_home, workers)

    def _arrange(self, workers: WorkerSets) -> None:
        """Have the chunks of each stripe share their parity too. Then they are moved apart, and stay so."""
        self._arranged = True
        if any(len(self._apart(group, workers)) < len(self._pieces(group)) for group in self.groups):
            for group in self.groups:
                if chunks := list(self._pieces(group).values()):
                    chunks[0].owner.keep_together(chunks, workers)

    def _plan(
        self, group: RowGroup, workers: WorkerSets, settled: bool
    ) -> tuple[StripeCode, dict[int, str]] | None:
        width = self._full_width(group)
        if group.coded or len(workers.domains(workers.responsive)) < width:
            return super()._plan(group, workers, settled)
        if not self._arranged:
            self._arrange(workers)
        stripes = (chunk.stripe for chunk in self._pieces(group).values())
        if any(stripe and not (stripe.coded or stripe.failures) for stripe in stripes):
            self.audit_within(0)  # its chunks are still being moved
            return None
        placed = {j: [home] for j, home in self._apart(group, workers).items() if home in workers.responsive}
        change = plan_stripe(placed, width, width, workers, self._loads, recode=False)
        code = stripe_code(self.spec.code, width, self.spec.redundancy, self.view.dtype)
        return replace(code, piece_rows=self.spec.piece_rows), change.homes if change else {}

    def _on_written(self, group: RowGroup, job: WriteJob) -> None:
        if not group.coded and job.code and job.code.piece_rows:
            chunks = self.source.inputs[group.index]
            group.blocks |= {j: key for j, key in enumerate(chunks) if j not in job.results}
        super()._on_written(group, job)


def encoding_for(context: DatasetContext, spec: CodedSpec, chunks: PersistedChunks) -> Encoding:
    if spec.piece_rows:
        return BorrowingEncoding(context, spec, chunks)
    return Encoding(context, spec, spec.view, SourceKeys(context, spec.stripe_inputs()))
