"""Resident data on the scheduler."""

from __future__ import annotations

from collections.abc import Collection

from dask.typing import Key
from distributed.scheduler import TaskState, WorkerState

from dask_ccam._compat.scheduler import HOLD, Placement
from dask_ccam._protocol.snapshot import Snapshot
from dask_ccam._resident.scheduler.placeholders import Placeholders
from dask_ccam._resident.scheduler.registry import ResidentRegistry
from dask_ccam._resident.spec import PLACEHOLDER
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.plugin import StragglerPlugin
from dask_ccam._scheduler.tasks import TaskRecord, TrackedTasks


def _is_placeholder(record: TaskRecord | None) -> bool:
    return bool(record and record.mark and record.mark.role == PLACEHOLDER)


class ResidentExtension(Extension):
    """Keeps resident data whole, and delivers the results of the placeholders that read it."""

    worker_modules = ("dask_ccam._resident.worker", "dask_ccam._resident.parity", "dask_ccam._resident.room")

    def __init__(self, tasks: TrackedTasks, residents: ResidentRegistry, placeholders: Placeholders) -> None:
        self.residents, self.placeholders = residents, placeholders
        self.handlers = residents.handlers
        self._tasks = tasks

    def place(self, ts: TaskState, record: TaskRecord) -> Placement:
        if (chunk := self.residents.chunks.by_key.get(ts.key)) and chunk.lineage:
            self.residents.rebuilder.request(chunk)
            return HOLD
        if not _is_placeholder(record):
            return None
        self.placeholders.request(ts)
        return HOLD

    def transition(self, ts: TaskState, record: TaskRecord, start: str, finish: str) -> None:
        if chunk := self.residents.chunks.by_key.get(ts.key):
            self.residents.chunks.transition(chunk, start, finish)

    def rescue(self, ts: TaskState) -> bool:
        if self.residents.chunks.by_key and self.residents.rebuilder.rescue(ts):
            return True
        if found := _is_placeholder(self._tasks.records.get(ts)):
            self.placeholders.request(ts)
        return found

    def survives(self, ts: TaskState, workers: Collection[WorkerState]) -> bool | None:
        return self.residents.survives(ts.key, {ws.address for ws in workers})

    def must_keep(self, key: Key, worker: str) -> bool:
        return self.residents.chunks.must_keep(key, worker)

    def tick(self) -> None:
        self.residents.tick()
        self.placeholders.tick()

    def worker_added(self, address: str) -> None:
        self.residents.workers_changed()

    def worker_removed(self, address: str) -> None:
        self.residents.workers_changed()

    def client_removed(self, client: str) -> None:
        self.residents.client_removed(client)

    def describe(self, snapshot: Snapshot) -> None:
        snapshot["residents"] += self.residents.rows()

    def stand_down(self) -> None:
        """Placeholders and persisted chunks stay, since nobody else can deliver them."""
        for chunk in self.residents.chunks.by_key.values():
            self.residents.chunks.track(chunk)
        for ts, record in list(self._tasks.records.items()):
            if _is_placeholder(record):
                self._tasks.protect(ts, record.submission, rescue=True)

    def clear(self) -> None:
        self.placeholders.open.clear()
        self.residents.clear()

    def close(self) -> None:
        self.residents.close()

    def leftovers(self) -> list[object]:
        return [*self.placeholders.open, *self.residents.leftovers()]


def extension(plugin: StragglerPlugin) -> Extension:
    residents = ResidentRegistry(plugin)
    placeholders = Placeholders(plugin.races, plugin.costs, residents)
    return ResidentExtension(plugin.tasks, residents, placeholders)
