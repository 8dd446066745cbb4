"""Let one attempt at a time of a task have effects.

A worker that thaws still runs what it was sent. So it asks just before a task with effects starts, and
one that has not asked can be moved. A task that seemed pure asks before its first effect.
"""

from __future__ import annotations

import asyncio
from dataclasses import dataclass

from dask.typing import Key
from distributed.scheduler import TaskState, WorkerState

from dask_ccam._compat.scheduler import SchedulerAdapter
from dask_ccam._protocol import messages
from dask_ccam._protocol.messages import Effect, Orders
from dask_ccam._scheduler.boundary import ErrorBoundary
from dask_ccam._scheduler.effects.hazards import Hazards
from dask_ccam._scheduler.health.agents import Agents
from dask_ccam._scheduler.tasks import TaskRecord, TrackedTasks


@dataclass(eq=False)
class Permits:
    """Grants a permit to the attempt that the scheduler is waiting for, once any earlier one has ended."""

    adapter: SchedulerAdapter
    tasks: TrackedTasks
    hazards: Hazards
    agents: Agents
    boundary: ErrorBoundary

    def __post_init__(self) -> None:
        # Attempts that Dask or the user cancelled after they had started, with their workers.
        self.earlier: dict[Key, tuple[str, asyncio.Future[None]]] = {}

    def brief(self, ts: TaskState, record: TaskRecord, orders: Orders) -> None:
        assert ts.processing_on
        agent = self.agents.states.get(ts.processing_on.address)
        if when := self.hazards.ask_before(ts, record):
            orders["ask_before"] = when
        record.awaits_permit = when == "start" and agent is not None and agent.hired
        # What follows from a write cannot be made again without it.
        if when == "start" or self._follows_effects(ts):
            orders["receipt"] = record.follows_effects = True

    def _follows_effects(self, ts: TaskState) -> bool:
        return any(dep and dep.follows_effects for dep in map(self.tasks.records.get, ts.dependencies))

    async def request(self, worker: str, key: Key, run_id: int, effect: Effect | None = None) -> bool:
        if (earlier := self.earlier.get(key)) and earlier[0] != worker:
            await asyncio.wait([earlier[1]])
        granted = self.boundary.call(self._grant, worker, key, run_id, effect)
        return self.adapter.is_current(key, worker, run_id) if granted is None else granted

    def _grant(self, worker: str, key: Key, run_id: int, effect: Effect | None) -> bool:
        if not self.adapter.is_current(key, worker, run_id):
            return False
        ts = self.adapter.scheduler.tasks[key]
        record = self.tasks.record(ts)
        if record.side:
            original = self.adapter.scheduler.tasks.get(record.adopt_as) if record.adopt_as else None
            if record.mark or original is None:  # a feature's own task, which repeats nothing
                return True
            if effect:
                self.hazards.saw(original, effect)
            return False
        if effect:
            self.hazards.saw(ts, effect)
            record.follows_effects = True
        self.agents.hear(worker)
        record.awaits_permit, record.permitted = False, True
        return True

    def left_worker(self, ts: TaskState, record: TaskRecord, worker: str, ended: bool) -> None:
        permitted, record.permitted, record.awaits_permit = record.permitted, False, False
        if permitted and ts.state == "memory" and self.hazards.repeatable(ts):  # it was only the first
            record.follows_effects = self._follows_effects(ts)
        if permitted and not ended and worker in self.agents.states and not self.hazards.repeatable(ts):
            self.earlier[ts.key] = worker, asyncio.ensure_future(self._outlast(worker, ts.key))

    async def _outlast(self, worker: str, key: Key) -> None:
        try:
            while worker in self.adapter.scheduler.workers:
                try:
                    return await self.adapter.ask(worker, messages.AWAIT_END, key=key)
                except OSError:
                    await asyncio.sleep(0.1)
        finally:
            if self.earlier.get(key, ("", None))[1] is asyncio.current_task():
                del self.earlier[key]

    def revoke(self, ws: WorkerState) -> None:
        """No attempt that was permitted on this worker is still running."""
        for ts in ws.processing:
            self.tasks.record(ts).permitted = False
        for key, (worker, waiting) in list(self.earlier.items()):
            if worker == ws.address:
                del self.earlier[key]
                waiting.cancel()

    def close(self) -> None:
        for _, waiting in self.earlier.values():
            waiting.cancel()
