"""Know which attempts have started, and keep those that were given up from having effects.

A worker that thaws still runs what it was sent. So it asks just before it starts a task that is not known to
be pure, and one that has not asked can be moved.
"""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass

from dask.typing import Key
from distributed.scheduler import TaskState

from dask_ccam._compat.scheduler import UNFINISHED, SchedulerAdapter, came_from_its_worker, caused_by_us
from dask_ccam._protocol import messages
from dask_ccam._protocol.messages import Orders
from dask_ccam._scheduler.boundary import ErrorBoundary
from dask_ccam._scheduler.effects import policy
from dask_ccam._scheduler.effects.hazards import Hazards
from dask_ccam._scheduler.effects.repeats import Repeats
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.health.agents import Agents
from dask_ccam._scheduler.tasks import TaskAttempt, TaskRecord, TrackedTasks


@dataclass(eq=False, slots=True)
class Earlier:
    """An attempt that may have effects and may still be running, though its task has left its worker."""

    attempt: TaskAttempt
    ended: asyncio.Future[None]
    writes: bool
    restartable: bool


@dataclass(eq=False)
class Permits:
    """Grants a permit to the attempt that the scheduler is waiting for, once any earlier write has ended."""

    adapter: SchedulerAdapter
    tasks: TrackedTasks
    hazards: Hazards
    repeats: Repeats
    agents: Agents
    boundary: ErrorBoundary
    extensions: Sequence[Extension]

    def __post_init__(self) -> None:
        self.earlier: dict[Key, Earlier] = {}

    def brief(self, ts: TaskState, record: TaskRecord, orders: Orders) -> None:
        """The orders of an attempt that is the user's."""
        attempt = record.attempt
        assert attempt
        identity, group = self.hazards.identity(ts), ts.group
        if ts.actor or identity.exempt:
            record.has_started = True
            return
        if record.instead:
            orders["instead"], record.instead = record.instead, None
        usual = self.adapter.usual_seconds(ts) if group.duration else None
        if policy.needs_permit(identity, len(group), usual):
            orders["ask"] = True
            # A worker that is still running an earlier attempt goes on with that one.
            resumed = ts.key in self.earlier and self.earlier[ts.key].attempt.worker == attempt.worker
            if attempt.watched and not resumed:
                attempt.state = "asking"
        record.has_started |= attempt.state != "asking"
        if identity.verdict == "restartable":
            orders["gate"] = "each"
            if identity.unknown and not identity.shuffles and attempt.state == "asking":
                orders["announce"] = attempt.announces = True
        elif identity.verdict in ("pure", "unknown") and not identity.declared:
            orders["gate"] = "first"
        harmless = identity.verdict in ("pure", "shuffle")
        if identity.shuffles and not harmless:
            orders["keep_outcome"] = True
        # What follows from an effect cannot be made again without it.
        if not harmless or any(self.tasks.peek(dep).follows_effects for dep in ts.dependencies):
            record.follows_effects = True
            orders["receipt"] = policy.receipt_limit(len(group))

    def must_wait(self, ts: TaskState) -> bool:
        """Whether the task is best kept off the workers until an earlier attempt has ended."""
        earlier = self.earlier.get(ts.key)
        if earlier is None:
            return False
        sidelined = self.adapter.scheduler.workers.get(earlier.attempt.worker) in self.adapter.sidelined
        return earlier.attempt.state == "withdrawn" or (earlier.writes and sidelined)

    async def request(self, worker: str, key: Key, run_id: int, writing: bool = False) -> bool:
        if (earlier := self.earlier.get(key)) and earlier.writes and earlier.attempt.worker != worker:
            await asyncio.wait([earlier.ended])
        ts = self.adapter.scheduler.tasks.get(key)
        if (
            ts in self.tasks.active
            and (known := self.tasks.peek(ts).identity)
            and known.verdict == "restartable"
        ):
            for extension in self.extensions:
                await extension.before_start(ts, worker)
        self.boundary.flush()
        if not (ts and self.adapter.is_current(key, worker, run_id)):
            return False
        if (record := self.tasks.records.get(ts)) and record.attempt:
            record.has_started = True
            if record.awaits_permit or (writing and record.is_preparing):
                record.attempt.state = "preparing" if record.attempt.announces and not writing else "free"
        self.agents.started(worker, key)
        return True

    def effect(self, worker: str, key: Key, run_id: int, effect: str) -> bool:
        """Whether an attempt may go on to an effect. One that the user cancelled does, as in plain Dask."""
        agent, ts = self.agents.states.get(worker), self.adapter.scheduler.tasks.get(key)
        if agent is None or run_id in agent.given_up:
            return False
        self.agents.hear(worker)
        if ts is None or (record := self.tasks.records.get(ts)) is None:
            return True
        if record.side or record.is_repeating:
            if original := self.repeats.subject(ts, record):
                self.hazards.spoil(original, effect, final=True)
            return False
        if self.hazards.identity(ts).verdict != "restartable":
            self.hazards.spoil(ts, effect, final=True)
            record.follows_effects = True
        return True

    def left_worker(self, ts: TaskState, record: TaskRecord, stimulus_id: str) -> None:
        attempt = record.attempt
        if attempt is None or attempt.state in ("asking", "confined") or ts.state in ("memory", "erred"):
            return
        if came_from_its_worker(stimulus_id) or attempt.worker not in self.adapter.scheduler.workers:
            return
        by_us = caused_by_us(stimulus_id)
        if self.hazards.is_harmless(ts) or (by_us and record.is_preparing and record.shown_pure):
            if by_us or record.is_repeating:
                self._dismiss(ts.key, attempt)
            return
        verdict = self.hazards.identity(ts).verdict
        restartable = verdict == "restartable" and not self.hazards.is_unproven(ts)
        self.forget(ts.key)
        attempt.state = "withdrawn" if by_us else "cancelled"
        ended = asyncio.ensure_future(self._outlast(ts, record, attempt))
        self.earlier[ts.key] = Earlier(attempt, ended, verdict != "unknown", restartable)

    async def _outlast(self, ts: TaskState, record: TaskRecord, attempt: TaskAttempt) -> None:
        try:
            outcome = await self.adapter.insist(
                attempt.worker, messages.AWAIT_END, key=ts.key, run_id=attempt.id
            )
            if ts.state in UNFINISHED and attempt.state == "withdrawn":
                record.instead = outcome
        finally:
            if ts.key in self.earlier and self.earlier[ts.key].attempt is attempt:
                del self.earlier[ts.key]

    def give_up(self, key: Key) -> None:
        """A second copy stands for an earlier attempt, if there is one."""
        if earlier := self.earlier.get(key):
            self._dismiss(key, earlier.attempt)
        self.forget(key)

    def _dismiss(self, key: Key, attempt: TaskAttempt) -> None:
        """It may have no effect from now on, and need not keep its slot."""
        if agent := self.agents.states.get(attempt.worker):
            agent.given_up.append(attempt.id)
            if agent.hired:
                self.adapter.send(attempt.worker, messages.LOST, key=key)

    def forget(self, key: Key) -> None:
        if earlier := self.earlier.pop(key, None):
            earlier.ended.cancel()

    def worker_removed(self, address: str) -> None:
        for key in [key for key, earlier in self.earlier.items() if earlier.attempt.worker == address]:
            self.forget(key)

    def close(self) -> None:
        for key in list(self.earlier):
            self.forget(key)
