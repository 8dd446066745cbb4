"""Keep what runs again for the plugin's sake from having effects.

That is a second copy or a trial, and also any task of the user's that Dask computes again only because one
of the plugin's own tasks needs it.
"""

from __future__ import annotations

from dataclasses import dataclass

from dask.typing import Key
from distributed.scheduler import TaskState

from dask_ccam._compat.scheduler import SchedulerAdapter, has_run
from dask_ccam._protocol.messages import Orders
from dask_ccam._scheduler.effects.hazards import Hazards, sends_shards
from dask_ccam._scheduler.effects.policy import SHUFFLE
from dask_ccam._scheduler.side import SideTasks
from dask_ccam._scheduler.tasks import TaskRecord, TrackedTasks


@dataclass(eq=False)
class Repeats:
    """Tells these attempts from the user's, gives them their orders, and learns from how they end."""

    adapter: SchedulerAdapter
    tasks: TrackedTasks
    side: SideTasks
    hazards: Hazards

    def original(self, ts: TaskState, record: TaskRecord) -> TaskState | None:
        """The task that this one would repeat for the plugin's sake, which may be itself."""
        if record.side:
            return self.adapter.scheduler.tasks.get(record.side.repeats) if record.side.repeats else None
        return ts if has_run(ts) and self.side.sole_readers(ts) else None

    def is_barred(self, ts: TaskState, record: TaskRecord, original: TaskState | None) -> bool:
        if original is None:
            return bool(record.side and record.side.repeats)  # what it was to repeat is forgotten
        hazard = self.hazards.of(original)
        if hazard is None:
            return False
        if self._is_trial(record):
            return hazard.kind not in ("write", "shuffle")
        return hazard is not SHUFFLE or (self.hazards.is_unproven(original) and sends_shards(original))

    def abandon(self, ts: TaskState) -> None:
        """Fail the side tasks that a barred task is, or is held for."""
        if self.tasks.side(ts):
            self.adapter.give_up(ts)
        elif ts.state == "no-worker":
            self.adapter.fail_waiting(self.side.sole_readers(ts))

    @staticmethod
    def _is_trial(record: TaskRecord) -> bool:
        return bool(record.side and record.side.repeats and not record.side.adopt_as)

    def brief(self, record: TaskRecord, original: TaskState, orders: Orders) -> None:
        assert record.attempt
        identity = self.hazards.identity(original)
        if self._is_trial(record):
            orders["confine"] = "trial"
        elif identity.unknown and not sends_shards(original):
            orders["confine"] = "unpacking" if identity.shuffles else "whole"
        elif identity.verdict == "pure" and not identity.declared:
            orders["gate"] = "first"
        record.attempt.state = "confined" if "confine" in orders else "repeating"

    def came_out_pure(self, ts: TaskState, record: TaskRecord) -> None:
        if original := self.subject(ts, record):
            record = self.tasks.record(original)
            record.shown_pure = not record.spoiled

    def spoiled(self, worker: str, key: Key, run_id: int, reason: str, final: bool) -> None:
        ts = self.adapter.scheduler.tasks.get(key)
        record = self.tasks.peek(ts)
        if ts and record.attempt and record.attempt.id == run_id and (original := self.subject(ts, record)):
            self.hazards.spoil(original, reason, final)

    def subject(self, ts: TaskState, record: TaskRecord) -> TaskState | None:
        """The task whose code a repeating attempt runs."""
        return self.original(ts, record) if record.side else ts
