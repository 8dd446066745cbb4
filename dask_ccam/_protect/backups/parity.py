"""Backups of larger results: stripes with parity, in the storage engine of `persist`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from distributed.scheduler import TaskState, WorkerState

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._resident.scheduler.chunks import PersistedChunk, PersistedChunks
from dask_ccam._resident.scheduler.jobs import DatasetContext
from dask_ccam._resident.scheduler.persisted import ChunkParity
from dask_ccam._resident.scheduler.rebuilds import Rebuilder
from dask_ccam._resident.scheduler.reservations import Reservations
from dask_ccam._resident.scheduler.store import KeyStore
from dask_ccam._resident.spec import PersistedSpec
from dask_ccam._scheduler.plugin import StragglerPlugin


@dataclass(eq=False)
class BackedUpChunks(PersistedChunks):
    """No client has asked for these, so none is kept or made again for its stripe's sake."""

    drop: Callable[[TaskState], None]

    def track(self, chunk: PersistedChunk) -> None:
        """It is part of a protected job."""

    def is_wanted(self, chunk: PersistedChunk) -> bool:
        return self.is_current(chunk)

    def let_go(self, chunk: PersistedChunk) -> None:
        """It goes when it is dropped."""

    def give_up(self, chunk: PersistedChunk, reason: str) -> None:
        self.drop(chunk.ts)


class BackupParity:
    """Gathers results until they fill a stripe, and keeps one data set for each redundancy."""

    def __init__(self, plugin: StragglerPlugin, drop: Callable[[TaskState], None]) -> None:
        """`drop` is told of a lost result that cannot be rebuilt."""
        self._store = store = KeyStore(plugin.scheduler, plugin.profiles)
        self._context = DatasetContext("backups", store, plugin.side, Reservations(store), lambda: None)
        self.chunks = BackedUpChunks(
            *plugin.basics, store, plugin.versions, lambda lost: self.rebuilder.request(lost), drop
        )
        self.rebuilder: Rebuilder = Rebuilder(*plugin.basics, self._context, self.chunks)
        self._sets: dict[int, ChunkParity] = {}
        self._gathered: dict[TaskState, float] = {}  # since when

    def add(self, ts: TaskState) -> None:
        self._gathered[ts] = monotonic()

    def remove(self, ts: TaskState) -> None:
        self._gathered.pop(ts, None)
        if (chunk := self.chunks.by_key.get(ts.key)) and chunk.ts is ts:
            self.chunks.remove(chunk)
            self.chunks.resume(chunk)

    def is_safe(self, ts: TaskState) -> bool:
        return bool((chunk := self.chunks.by_key.get(ts.key)) and chunk.coded_in)

    def is_being_rebuilt(self, ts: TaskState) -> bool:
        return bool((chunk := self.chunks.by_key.get(ts.key)) and chunk.lineage)

    def partners(self, ts: TaskState) -> list[TaskState]:
        """The results in its stripe, which would have to be coded anew without it."""
        chunk = self.chunks.by_key.get(ts.key)
        return [other.ts for other in chunk.stripe.chunks] if chunk and chunk.stripe else []

    def is_block(self, ts: TaskState) -> bool:
        return any(client.client_key == self._context.owner for client in ts.who_wants or ())

    def worker_leaving(self, ws: WorkerState) -> None:
        """Dask would log a parity that goes with it as lost data."""
        lost = [ts.key for ts in ws.has_what if ts.who_has == {ws} and self.is_block(ts)]
        self._store.release(self._context.owner, lost)

    def advance(self, redundancy: int) -> None:
        if not (self._sets or self._gathered):
            return
        workers = self._store.workers()
        self.rebuilder.advance(workers)
        if self._gathered:
            blocks = self._set_for(redundancy)
            width = blocks.shape_for(workers.surviving(redundancy))[0]
            ripe = monotonic() > next(iter(self._gathered.values())) + tuning.RECONSIDER
            for ts in list(self._gathered)[: None if ripe else len(self._gathered) // width * width]:
                del self._gathered[ts]
                blocks.admit(ts.key, rescue=True)
        for level, blocks in list(self._sets.items()):
            blocks.advance(workers.surviving(level), settled=False)
            if blocks.is_empty() and not blocks.groups:
                del self._sets[level]
        if not self._sets:
            self._store.release_all(self._context.owner)

    def _set_for(self, redundancy: int) -> ChunkParity:
        if redundancy not in self._sets:
            context = replace(self._context, redundancy=redundancy)
            spec = PersistedSpec([], (0,), redundancy, rescue=True)
            self._sets[redundancy] = ChunkParity(context, spec, self.chunks, self.rebuilder)
        return self._sets[redundancy]

    def clear(self) -> None:
        """Once every result has been removed."""
        self.rebuilder.clear()
        while self._sets:
            blocks = self._sets.popitem()[1]
            blocks.close()
        self._store.release_all(self._context.owner)

    def leftovers(self) -> list[object]:
        return [
            *self._sets,
            *self._gathered,
            *self.rebuilder.pending,
            *self._context.reservations.leftovers(),
        ]
