"""Restore the results that are lost with a worker from their receipts, so that their tasks stay finished."""

from __future__ import annotations

import pickle
from dataclasses import dataclass
from functools import partial

from dask.typing import Key
from distributed.scheduler import TaskState, WorkerState

from dask_ccam import _tuning as tuning
from dask_ccam._compat.resident import KeyAdapter, Lineage
from dask_ccam._compat.scheduler import HOLD, UNFINISHED, Placement, failure_of
from dask_ccam._compat.task_spec import Task
from dask_ccam._scheduler.effects.hazards import sends_shards
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.part import Part
from dask_ccam._scheduler.tasks import TaskRecord


@dataclass(slots=True)
class Restoration:
    """Of one result. Its lineage is set aside meanwhile, or Dask would compute its inputs again."""

    receipt: bytes
    lineage: Lineage
    source: Key | None = None  # the side task that unpickles it
    attempts: int = 0


@dataclass(eq=False)
class Receipts(Part, Extension):
    """If a receipt cannot be unpickled, its task runs again as it would in plain Dask."""

    def __post_init__(self) -> None:
        self._keys = KeyAdapter(self.scheduler)
        self._pending: dict[TaskState, Restoration] = {}

    def worker_leaving(self, ws: WorkerState, expected: bool) -> list[TaskState]:
        def is_missing(ts: TaskState) -> bool:
            return ts.state == "released" or ts.who_has == {ws}

        needed = [ts for ts in ws.has_what if is_missing(ts)]
        seen = set(needed)
        for ts in needed:
            record = self.tasks.peek(ts)
            if record.side or any(each.survives(ts, [ws]) for each in self.extensions):
                continue
            receipt = record.receipt or record.old_receipt
            if receipt and not (record.mark or ts.actor or sends_shards(ts) or ts in self._pending):
                lineage = self._keys.suspend_lineage(ts, Task(ts.key, pickle.loads, receipt))
                self.tasks.follow(ts)
                self._pending[ts] = Restoration(receipt, lineage)
                self.defer(partial(self._advance, ts))
            else:
                needed += filter(is_missing, ts.dependencies - seen)
                seen |= ts.dependencies
        return []

    def place(self, ts: TaskState, record: TaskRecord) -> Placement:
        return HOLD if self._pending and ts in self._pending else None

    def tick(self) -> None:
        hopeless = 0 < len(self.agents.failed) == len(self.agents.states)  # only an agent can file a result
        for ts in [ts for ts in self._pending if hopeless or ts.state not in UNFINISHED]:
            self._finish(ts)

    def _advance(self, ts: TaskState) -> None:
        if (restoration := self._pending.get(ts)) is None:
            return
        if ts.state not in UNFINISHED or restoration.attempts >= tuning.MAX_MISHAPS:
            self._finish(ts)
            return
        restoration.attempts += 1
        key = restoration.source = f"ccam-receipt-{self.side.new_name()}"
        self.side.submit(
            {key: Task(key, pickle.loads, restoration.receipt)},
            [key],
            on_done=partial(self._done, ts),
            adopt_as=ts.key,
            identical=True,
            prepare=lambda task: self.adapter.rank_before(task, ts.waiters or ()),
        )

    def _done(self, ts: TaskState, key: Key, ok: bool) -> None:
        source, restoration = self.scheduler.tasks.get(key), self._pending.get(ts)
        if restoration and source and failure_of(source):
            restoration.attempts = tuning.MAX_MISHAPS
        self.side.release([key])
        self._advance(ts)

    def _finish(self, ts: TaskState) -> None:
        restoration = self._pending.pop(ts)
        self.side.release(filter(None, [restoration.source]))
        if ts.state == "memory":
            self.tasks.record(ts).receipt = restoration.receipt
            self.job_of(ts).count("restored_results")
        self._keys.resume_lineage(ts, restoration.lineage)

    def stand_down(self) -> None:
        for ts in list(self._pending):
            self._finish(ts)

    def leftovers(self) -> list[object]:
        return [*self._pending]
