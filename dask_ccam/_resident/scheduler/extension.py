"""Resident data on the scheduler."""

from __future__ import annotations

from distributed.metrics import monotonic
from distributed.scheduler import TaskState

from dask_ccam._compat.scheduler import HOLD, Placement
from dask_ccam._protocol.snapshot import Snapshot
from dask_ccam._resident.scheduler.placeholders import Placeholders
from dask_ccam._resident.scheduler.registry import Residents
from dask_ccam._resident.spec import PLACEHOLDER
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.plugin import StragglerPlugin
from dask_ccam._scheduler.tasks import TaskRecord, TrackedTasks

SURVEY_TICK = 0.2


def _is_placeholder(record: TaskRecord | None) -> bool:
    return bool(record and record.mark and record.mark.role == PLACEHOLDER)


class ResidentExtension(Extension):
    """Keeps resident data whole, and delivers the results of the placeholders that read it."""

    worker_modules = ("dask_ccam._resident.worker",)

    def __init__(self, tasks: TrackedTasks, residents: Residents, placeholders: Placeholders) -> None:
        self.residents, self.placeholders = residents, placeholders
        self.handlers = residents.handlers
        self._tasks = tasks
        self._next_survey = 0.0

    def place(self, ts: TaskState, record: TaskRecord) -> Placement:
        if not _is_placeholder(record):
            return None
        self.placeholders.request(ts)
        return HOLD

    def transition(self, ts: TaskState, record: TaskRecord, start: str, finish: str) -> None:
        if finish == "forgotten" and record.mark:
            self.placeholders.open.pop(ts, None)

    def rescue(self, ts: TaskState) -> bool:
        if found := _is_placeholder(self._tasks.records.get(ts)):
            self.placeholders.request(ts)
        return found

    def tick(self) -> None:
        if (now := monotonic()) >= self._next_survey:
            self._next_survey = now + SURVEY_TICK
            self.residents.tick()
        self.placeholders.tick()

    def worker_added(self, address: str) -> None:
        self.residents.worker_added(address)

    def worker_removed(self, address: str) -> None:
        self.residents.worker_removed(address)

    def client_removed(self, client: str) -> None:
        self.residents.client_removed(client)

    def describe(self, snapshot: Snapshot) -> None:
        snapshot["residents"] += self.residents.rows()

    def stand_down(self) -> None:
        """Placeholders stay, since nobody else can deliver them."""
        for ts, record in list(self._tasks.records.items()):
            if _is_placeholder(record):
                self._tasks.protect(ts, record.submission, rescue=True)

    def clear(self) -> None:
        self.placeholders.open.clear()
        self.residents.clear()

    def leftovers(self) -> list[object]:
        return [*self.placeholders.open, *self.residents.leftovers()]


def extension(plugin: StragglerPlugin) -> Extension:
    residents = Residents(plugin.side, plugin.profiles)
    placeholders = Placeholders(plugin.adapter, plugin.side, plugin.races, residents, plugin.defer)
    return ResidentExtension(plugin.tasks, residents, placeholders)
