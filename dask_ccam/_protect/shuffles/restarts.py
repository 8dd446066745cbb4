"""Choose a shuffle's receivers well, and start one that keeps no shards again without its straggler.

Finished outputs stay, and after the restart they get second copies like any other result.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import NamedTuple

from distributed.scheduler import TaskState, WorkerState

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._compat.scheduler import UNFINISHED, has_run
from dask_ccam._compat.shuffle import (
    ActiveShuffle,
    ShuffleAdapter,
    barriers_of,
    is_barrier,
    keeps_shards,
    siblings,
)
from dask_ccam._protect import policy
from dask_ccam._protect.errands import Errands
from dask_ccam._protect.shards.worker import KeepingRun
from dask_ccam._protect.shuffles.ledgers import Ledgers
from dask_ccam._protect.shuffles.shares import Shares
from dask_ccam._protect.shuffles.speeds import is_bound_to, is_full, moving_speed
from dask_ccam._protect.shuffles.vetting import Obstacle, Vetting, for_good
from dask_ccam._protocol import messages
from dask_ccam._scheduler.effects.hazards import sends_shards
from dask_ccam._scheduler.effects.policy import SHUFFLE
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.part import Part
from dask_ccam._scheduler.rescue.rescuer import Rescuer
from dask_ccam._scheduler.rescue.waits import Waits
from dask_ccam._scheduler.tasks import Note


class KeptError(NamedTuple):
    """Of a task that has met a full disk. A restart makes it void."""

    run_id: int | None
    since: float
    report: Callable[[], None]


@dataclass(slots=True)
class ShuffleTimes:
    """Kept in the record of a shuffle's barrier."""

    started: float
    transferred: float | None = None
    restarts: int = 0


_TIMES = Note[ShuffleTimes]()


@dataclass(eq=False)
class Restarts(Part, Extension):
    """Steers the shuffles of protected jobs."""

    dask: ShuffleAdapter
    rescuer: Rescuer
    waits: Waits
    errands: Errands
    vetting: Vetting
    ledgers: Ledgers
    shares: Shares

    def __post_init__(self) -> None:
        self.dask.hook(self, self.boundary.call)
        self._errors: dict[TaskState, KeptError] = {}
        self._next_attempt = 0.0
        self._obstacles: dict[WorkerState, Obstacle] = {}

    def close(self) -> None:
        self.stand_down()
        self.dask.close()

    def stand_down(self) -> None:
        while self._errors:
            self._errors.popitem()[1].report()

    def leftovers(self) -> list[object]:
        return [*self._errors]

    def is_protected(self, ts: TaskState) -> bool:
        record = self.tasks.peek(ts)
        return record.rescue and record.submission.whole

    def receivers(self, barrier: TaskState) -> list[str] | None:
        times = self._times(barrier)
        times.started, times.transferred = monotonic(), None
        workers = self.scheduler.workers
        allowed = [workers[w] for w in barrier.worker_restrictions or workers if w in workers]
        able = (ws for ws in allowed if ws not in self.adapter.sidelined)
        speeds = {
            ws.address: min(moving_speed(self, ws), self.profiles.workers[ws.address].speed) for ws in able
        }
        return None if self.agents.alike or not speeds else policy.output_slots(speeds)

    def _times(self, barrier: TaskState) -> ShuffleTimes:
        return self.tasks.record(barrier).notes.setdefault(_TIMES, ShuffleTimes(monotonic()))

    def begun(self, barrier: TaskState, run_id: int, receivers: set[str]) -> None:
        self.ledgers.open(barrier, run_id, receivers)

    def restarting(self, barrier: TaskState) -> None:
        self.ledgers.forget(barrier)

    def goes_on(self, barrier: TaskState) -> bool:
        return self.ledgers.of(barrier) is not None

    async def run_hooks(self, barrier: TaskState, worker: str) -> Callable[..., KeepingRun] | None:
        return await self.ledgers.hooks_for(barrier, worker)

    def _active(self) -> list[ActiveShuffle]:
        """With the workers that each still depends on."""
        return [
            ActiveShuffle(each.barrier, ledger.parties, ledger.receivers)
            if (ledger := self.ledgers.of(each.barrier))
            else each
            for each in self.dask.active()
        ]

    def keep_back(self, ts: TaskState, report: Callable[[], None]) -> bool:
        barriers = barriers_of(ts)
        if not barriers or not all(map(self.is_protected, barriers)):
            return False
        if any(self._times(barrier).restarts >= tuning.MAX_MISHAPS for barrier in barriers):
            return False
        self._errors[ts] = KeptError(ts.run_id, monotonic(), report)
        return True

    def _review_errors(self) -> None:
        """Report those that no restart will spare the user."""
        hopeless = {ws for ws, obstacle in self._obstacles.items() if obstacle.lasting}
        to_shed = {ws.address for ws in self.adapter.sidelined - hopeless if is_full(self, ws)}
        restarting = {each.barrier for each in self.dask.active() if not to_shed.isdisjoint(each.receivers)}
        for ts, error in list(self._errors.items()):
            if not ts.processing_on or ts.run_id != error.run_id:
                del self._errors[ts]
            elif monotonic() > error.since + tuning.LAPSE and not restarting & barriers_of(ts):
                self._errors.pop(ts).report()

    def can_unpack(self, barrier: TaskState) -> bool:
        if not (self.is_protected(barrier) and keeps_shards(barrier)):
            return False
        if self.ledgers.of(barrier):
            return barrier.state in UNFINISHED or self.adapter.available(barrier)
        suspects = {ws.address for ws in self.adapter.sidelined}
        run = next((shuffle for shuffle in self._active() if shuffle.barrier is barrier), None)
        if run and not suspects.isdisjoint(run.receivers):
            return False
        return barrier.state in UNFINISHED or (run is not None and self.adapter.available(barrier))

    def obstacle(self, ws: WorkerState) -> str:
        """Dask restarts every shuffle of a worker that ends, whatever that repeats. Empty if it has none."""
        barriers = [shuffle.barrier for shuffle in self._active() if ws.address in shuffle.participants]
        if not all(map(self.is_protected, barriers)):
            return "its worker is part of the shuffle of a job that is not protected"
        obstacle = self._obstacles.get(ws) or self.shares.obstacles.get(ws)
        return (obstacle.reason if obstacle else "a shuffle has to do without it first") if barriers else ""

    def review(self, evicted: Collection[WorkerState]) -> None:
        """The `evicted` workers are to be part of no shuffle, so that they can be ended."""
        active = [shuffle for shuffle in self._active() if self.is_protected(shuffle.barrier)]
        for shuffle in active:
            if (
                shuffle.barrier.state == "memory"
                and (times := self._times(shuffle.barrier)).transferred is None
            ):
                times.transferred = monotonic()
        self._obstacles = {ws: why for ws, why in self._obstacles.items() if ws in self.adapter.sidelined}
        self.waits.keep_shuffles(
            (shuffle.barrier, ws, why.reason)
            for ws, why in (self.shares.obstacles | self._obstacles).items()
            for shuffle in active
            if ws.address in shuffle.participants and self.shares.is_awaited(shuffle.barrier)
        )
        if self._errors:
            self._review_errors()
        for ws in self.adapter.sidelined:
            if ws.address in self.profiles.workers and self._relieve(ws, active, ws in evicted):
                return

    def _relieve(self, ws: WorkerState, active: list[ActiveShuffle], evicted: bool) -> bool:
        """Whether anything was restarted."""
        waits = {
            ts: w for ts, w in self.waits.current.items() if w.worker is ws and w.hazard.kind == "shuffle"
        }
        speed = moving_speed(self, ws)
        self._move_bystanders(ws, [ts for ts in waits if ts.processing_on is ws], active, speed)
        # What only a slow worker holds can still be fetched from it.
        blocked = [] if speed else [ts for ts in waits if ts.processing_on is ws or self.adapter.stranded(ts)]
        behind = set(filter(self.is_protected, self._barriers_behind(blocked)))
        barriers = behind | {
            shuffle.barrier for shuffle in active if self._needs(shuffle, ws, speed, evicted)
        }
        barriers = set().union(*map(siblings, barriers))
        if not barriers or not self._is_due(barriers, ws, speed):
            return False
        if obstacle := self._obstacle(barriers, ws, speed):
            self._obstacles[ws] = obstacle
            for wait in waits.values():
                wait.obstacle = obstacle.reason
            return False
        self._obstacles.pop(ws, None)
        self._restart_without(ws, barriers)
        for barrier in behind:  # it may be needed by nothing but the second copies to come
            self.errands.keep(barrier)
        return True

    def _move_bystanders(
        self, ws: WorkerState, tasks: list[TaskState], active: list[ActiveShuffle], speed: float
    ) -> None:
        """Move the tasks for which no shuffle has counted on this worker. It is refused if it runs them."""
        sends = {shuffle.barrier for shuffle in active if ws.address in shuffle.participants}
        receives = {shuffle.barrier for shuffle in active if ws.address in shuffle.receivers}
        for ts in tasks:
            idle = ts.key not in self.agents.running(ts)
            if sends_shards(ts) and all(map(self.ledgers.of, barriers_of(ts))):  # its ledger sorts them out
                movable = idle or not self.profiles.answers(ws.address)
            else:
                movable = idle and not (
                    is_barrier(ts) or receives & ts.dependencies or sends & barriers_of(ts)
                )
            if movable and self.is_protected(ts):
                self.rescuer.move_when_due(ts, ws, hurried=bool(speed))

    def _needs(self, shuffle: ActiveShuffle, ws: WorkerState, speed: float, evicted: bool) -> bool:
        barrier = shuffle.barrier
        if ledger := self.ledgers.of(barrier):
            broken = is_full(self, ws) and ws.address in ledger.shares  # and so is every sender's buffer
            stranded = barrier.who_has == {ws} and not self.profiles.answers(ws.address)
            unmatched = ws.address in ledger.bound and not self.profiles.answers(ws.address)
            return broken or ((stranded or unmatched) and any(map(self._is_unread, barrier.dependents)))
        if evicted and ws.address in shuffle.participants:
            return True
        if barrier.state == "memory":
            unpacking = any(is_bound_to(ts, ws) for ts in barrier.dependents)
            lost = not speed and self.adapter.stranded(barrier)
            return lost or (unpacking and ws.address in shuffle.receivers)
        if speed:
            return ws.address in shuffle.receivers
        return ws.address in shuffle.participants or barrier.processing_on is ws

    def _is_unread(self, output: TaskState) -> bool:
        return output.state in UNFINISHED and not self.side.is_pin(output)

    def _barriers_behind(self, tasks: list[TaskState]) -> set[TaskState]:
        """Those of the shuffles that have to run again before these tasks can."""
        lineage = self.costs.lineage(tasks, stop=lambda ts: is_barrier(ts) and ts not in tasks)
        # An output that is still to be unpacked needs only its own worker.
        inputs = {dep for ts in lineage if not ts.processing_on for dep in ts.dependencies}
        return {dep for dep in inputs if is_barrier(dep) and not self.can_unpack(dep)}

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

    def start_over(self, failed: TaskState, barriers: set[TaskState]) -> None:
        if not self._obstacle(barriers, None, 1.0, failed):
            self._restart(barriers, f"{failed.key} met an earlier run")

    def _obstacle(
        self, barriers: set[TaskState], ws: WorkerState | None, speed: float, ended: TaskState | None = None
    ) -> Obstacle | None:
        outputs = {ts for barrier in barriers for ts in barrier.dependents}
        transfers = [ts for barrier in barriers for ts in barrier.dependencies]
        for ts in outputs:
            if (
                ts is ended
                or ts in self._errors
                or not ts.processing_on
                or self.tasks.record(ts).awaits_permit
            ):
                continue
            # What comes of such a first attempt counts, unless another is shown to be harmless.
            withdrawable = ts.processing_on is ws and not speed and self._can_withdraw(ts)
            if not (withdrawable or self.hazards.is_harmless(ts)):
                return Obstacle(f"a restart would cut {ts.key} short")
        if not all(map(keeps_shards, barriers)) and any(map(self.adapter.stranded, outputs)):
            return for_good("it keeps its shards in memory, so its outputs cannot be copied")
        obstacle = self.vetting.obstacle(transfers, any(map(has_run, outputs)))
        if obstacle and obstacle.lasting:
            self._next_attempt = monotonic() + tuning.RECONSIDER
        return obstacle

    def _can_withdraw(self, ts: TaskState) -> bool:
        hazard = self.hazards.of(ts)
        can_copy = all(map(keeps_shards, filter(is_barrier, ts.dependencies))) and not sends_shards(ts)
        if hazard is not None and hazard is not SHUFFLE and hazard.kind != "write":
            return False
        return can_copy or not self.hazards.is_unproven(ts)

    def _restart(self, barriers: set[TaskState], why: str) -> None:
        for barrier in barriers:
            self.job_of(barrier).count("restarted_shuffles")
            self.dask.restart(barrier, why)

    def _restart_without(self, ws: WorkerState, barriers: set[TaskState]) -> None:
        peers = {w for shuffle in self._active() if shuffle.barrier in barriers for w in shuffle.participants}
        for barrier in barriers:
            self._times(barrier).restarts += 1
        self._restart(barriers, f"worker {ws.address} is a straggler")
        self.adapter.redo([barrier for barrier in barriers if barrier.state == "memory"])
        # Shards on their way to it would hold a sender's thread and buffer for as long as it is silent.
        if not (self.profiles.answers(ws.address) or ws.actors):
            for peer in peers - {ws.address}:
                if (agent := self.agents.states.get(peer)) and agent.hired:
                    self.adapter.send(peer, messages.HANG_UP, peer=ws.address)
        self.history.note(ws.address, "a shuffle starts again without it")
