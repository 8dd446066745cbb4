"""Keep a peer-to-peer shuffle from waiting for a straggler.

Its shards stay on the workers that are to unpack them, so no part of it can be copied. All that helps is
to choose those workers well, and to start again without the straggler.
"""

from __future__ import annotations

from dataclasses import dataclass

from distributed.metrics import monotonic, time
from distributed.scheduler import TaskState, WorkerState

from dask_ccam._compat.scheduler import UNFINISHED, SchedulerAdapter
from dask_ccam._compat.shuffle import ActiveShuffle, ShuffleAdapter, is_barrier
from dask_ccam._protect import policy
from dask_ccam._protocol import messages
from dask_ccam._scheduler.boundary import ErrorBoundary
from dask_ccam._scheduler.costs import Costs
from dask_ccam._scheduler.effects.hazards import Hazards
from dask_ccam._scheduler.effects.policy import Hazard
from dask_ccam._scheduler.health.agents import Agents
from dask_ccam._scheduler.health.profiles import Profiles
from dask_ccam._scheduler.history import History
from dask_ccam._scheduler.rescue.rescuer import Rescuer
from dask_ccam._scheduler.rescue.waits import Waits
from dask_ccam._scheduler.tasks import TrackedTasks

NOTE = "shuffle"
RECONSIDER = 1.0  # seconds; finding that a restart is not safe means reading a whole lineage


@dataclass(slots=True)
class ShuffleTimes:
    """Kept in the record of a shuffle's barrier."""

    started: float
    transferred: float | None = None
    restarts: int = 0


@dataclass(eq=False)
class Shuffles:
    """Steers the shuffles of protected jobs."""

    adapter: SchedulerAdapter
    tasks: TrackedTasks
    agents: Agents
    profiles: Profiles
    costs: Costs
    hazards: Hazards
    rescuer: Rescuer
    waits: Waits
    history: History
    boundary: ErrorBoundary

    def __post_init__(self) -> None:
        self._dask = ShuffleAdapter(
            self.adapter.scheduler,
            self._is_protected,
            lambda barrier: self.boundary.call(self._receivers, barrier),
            self.adapter.available,
            lambda failed, barriers: self.boundary.call(self._start_over, failed, barriers),
        )
        self._next_attempt = 0.0

    def close(self) -> None:
        self._dask.close()

    def _is_protected(self, ts: TaskState) -> bool:
        record = self.tasks.records.get(ts)
        return bool(record and record.rescue and record.submission.whole)

    def _receivers(self, barrier: TaskState) -> list[str] | None:
        times = self._times(barrier)
        times.started, times.transferred = monotonic(), None
        workers = self.adapter.scheduler.workers
        allowed = [workers[w] for w in barrier.worker_restrictions or workers if w in workers]
        speeds = {ws.address: self._speed(ws) for ws in allowed if ws not in self.adapter.sidelined}
        return None if self.agents.alike or not speeds else policy.output_slots(speeds)

    def _times(self, barrier: TaskState) -> ShuffleTimes:
        return self.tasks.record(barrier).notes.setdefault(NOTE, ShuffleTimes(monotonic()))

    def _speed(self, ws: WorkerState) -> float:
        profile = self.profiles.workers[ws.address]
        if profile.state == "unresponsive":
            return 0.0
        return min(profile.speed, self.costs.link(ws) / self.costs.bandwidth)

    def _is_writing(self, ts: TaskState) -> bool:
        record = self.tasks.active.get(ts)
        hazard = record and ts.processing_on and not record.awaits_permit and self.hazards.of(ts)
        return bool(hazard and hazard.kind == "effects")

    def writing_beside(self, ws: WorkerState) -> bool:
        """Whether the worker's end would restart a shuffle, and so cut a healthy worker's write short."""
        return any(
            ts.processing_on not in self.adapter.sidelined and self._is_writing(ts)
            for shuffle in self._dask.active()
            if ws.address in shuffle.participants
            for ts in shuffle.barrier.dependents
        )

    def review(self) -> None:
        active = self._dask.active()
        for shuffle in active:
            if (
                shuffle.barrier.state == "memory"
                and (times := self._times(shuffle.barrier)).transferred is None
            ):
                times.transferred = monotonic()
        for ws in self.adapter.sidelined:
            if ws.address in self.profiles.workers and self._relieve(ws, active):
                return

    def _relieve(self, ws: WorkerState, active: list[ActiveShuffle]) -> bool:
        """Whether anything was restarted."""
        waits = {
            ts: w for ts, w in self.waits.current.items() if w.worker is ws and w.hazard.kind == "shuffle"
        }
        speed = self._speed(ws)
        self._move_bystanders(ws, [ts for ts in waits if ts.processing_on is ws], active, speed)
        # What only a slow worker holds can still be fetched from it.
        stranded = (
            [] if speed else [ts for ts in waits if self.adapter.stranded(ts) and self._is_protected(ts)]
        )
        outputs = [] if speed else [ts for ts in waits if ts.processing_on is ws and self._is_protected(ts)]
        barriers = {shuffle.barrier for shuffle in active if self._needs(shuffle, ws, speed)}
        barriers |= self._barriers_behind([*stranded, *outputs])
        # A merge's shuffles have their outputs in common.
        barriers |= {
            other for barrier in barriers for output in barrier.dependents for other in output.dependencies
            if is_barrier(other)
        }  # fmt: skip
        if not barriers or not self._is_due(barriers, ws, speed):
            return False
        held = [ts for ts in ws.has_what if self.adapter.stranded(ts) and (is_barrier(ts) or ts in stranded)]
        if obstacle := self._obstacle(barriers, held):
            for wait in waits.values():
                wait.obstacle = obstacle
            return False
        self._restart(barriers, held, ws)
        return True

    def _move_bystanders(
        self, ws: WorkerState, tasks: list[TaskState], active: list[ActiveShuffle], speed: float
    ) -> None:
        """Move the tasks for which no shuffle has counted on this worker. It is refused if it runs them."""
        sends = {shuffle.barrier for shuffle in active if ws.address in shuffle.participants}
        receives = {shuffle.barrier for shuffle in active if ws.address in shuffle.receivers}
        for ts in tasks:
            if is_barrier(ts) or not self._is_protected(ts) or receives & ts.dependencies:
                continue
            if not sends & ts.dependents and ts.key not in self.agents.running(ts):
                self.rescuer.move_when_due(ts, ws, hurried=bool(speed))

    def _needs(self, shuffle: ActiveShuffle, ws: WorkerState, speed: float) -> bool:
        barrier = shuffle.barrier
        if barrier.state == "memory":
            unpacking = any(ts in ws.processing for ts in barrier.dependents)
            lost = not speed and self.adapter.stranded(barrier)
            return lost or (unpacking and ws.address in shuffle.receivers)
        if speed:
            return ws.address in shuffle.receivers
        return ws.address in shuffle.participants or barrier.processing_on is ws

    def _barriers_behind(self, tasks: list[TaskState]) -> set[TaskState]:
        """Those of the shuffles that have to run again before these tasks can."""
        found, seen, pending = set(), set(tasks), list(tasks)
        while pending:
            ts = pending.pop()
            for dep in ts.dependencies - seen:
                seen.add(dep)
                if is_barrier(dep):
                    # An output that is still to be unpacked needs only its own worker.
                    if not ts.processing_on:
                        found.add(dep)
                elif not self.adapter.available(dep) and dep.state not in UNFINISHED:
                    pending.append(dep)
        return found

    def _is_due(self, barriers: set[TaskState], ws: WorkerState, speed: float) -> bool:
        now, redo, left, restarts = monotonic(), 0.0, 0.0, 0
        for barrier in barriers:
            times = self._times(barrier)
            spent = (times.transferred or now) - times.started
            inputs = len(barrier.dependencies)
            done = max(0.5, inputs - len(barrier.waiting_on or ())) / inputs
            unpacked = sum(ts.state not in UNFINISHED for ts in barrier.dependents) / len(barrier.dependents)
            # Unpacking, with what follows from it, is taken to last as long as the transfers.
            left += spent / done * (1 - done + 1 - min(unpacked, 0.5))
            redo, restarts = max(redo, spent), max(restarts, times.restarts)
        waited = now - self.profiles.workers[ws.address].since
        return now > self._next_attempt and policy.worth_restarting(waited, speed, redo, left, restarts)

    def _start_over(self, failed: TaskState, barriers: set[TaskState]) -> None:
        if not self._obstacle(barriers, [], failed):
            for barrier in barriers:
                self._dask.restart(barrier, f"{failed.key} met an earlier run")
            self.history.totals["restarted_shuffles"] += len(barriers)

    def _obstacle(
        self, barriers: set[TaskState], stranded: list[TaskState], ended: TaskState | None = None
    ) -> str:
        cancelled = {ts for task in (*barriers, *stranded) for ts in task.waiters or () if ts is not ended}
        if writing := next(filter(self._is_writing, cancelled), None):
            return f"a restart would cut {writing.key} short"
        transfers = [ts for barrier in barriers for ts in barrier.dependencies]
        redo = self.costs.redo([*stranded, *transfers], through_shuffles=True)
        if not isinstance(redo, Hazard):
            return ""
        self._next_attempt = monotonic() + RECONSIDER
        return f"the shuffle cannot restart: {redo.reason}"

    def _restart(self, barriers: set[TaskState], stranded: list[TaskState], ws: WorkerState) -> None:
        peers = {
            w for shuffle in self._dask.active() if shuffle.barrier in barriers for w in shuffle.participants
        }
        for barrier in barriers:
            self._times(barrier).restarts += 1
            self._dask.restart(barrier, f"worker {ws.address} is a straggler")
        self.adapter.redo([ts for ts in stranded if self.adapter.stranded(ts)])
        # Shards on their way to it would hold a sender's thread and buffer for as long as it is silent.
        if not (self._speed(ws) or ws.actors):
            for peer in peers - {ws.address}:
                if (agent := self.agents.states.get(peer)) and agent.hired:
                    self.adapter.send(peer, messages.HANG_UP, peer=ws.address)
        self.history.totals["restarted_shuffles"] += len(barriers)
        self.history.note(time(), ws.address, "a shuffle starts again without it")
