"""Free a write that hangs or whose worker is silent, by making sure that its process never goes on."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from distributed.scheduler import TaskState, WorkerState

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._compat.departures import innocent
from dask_ccam._compat.leases import leases_of
from dask_ccam._config import read_seconds
from dask_ccam._protect import nanny, policy
from dask_ccam._protect.deaths import Deaths
from dask_ccam._protect.errands import Errands
from dask_ccam._protect.losses import Losses
from dask_ccam._protect.nannies import Nannies, NannyState
from dask_ccam._protect.shuffles.restarts import Restarts
from dask_ccam._protocol import messages
from dask_ccam._scheduler.effects.policy import Hazard
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.part import Part
from dask_ccam._scheduler.rescue.copies import Copies
from dask_ccam._scheduler.rescue.waits import Waits
from dask_ccam._scheduler.tasks import Submission


class _UnderWay(str):
    """An obstacle that passes by itself: the worker's end is only a matter of time."""


def _allowed() -> bool:
    """By the scheduler's own setting."""
    try:
        return read_seconds("fence-after") is not None
    except ValueError:
        return False


@dataclass(eq=False)
class Fences(Part, Extension):
    """Has a worker ended by its nanny, or waits out its lease, once that is known to be harmless."""

    copies: Copies
    waits: Waits
    nannies: Nannies
    losses: Losses
    shuffles: Restarts
    errands: Errands
    deaths: Deaths

    def __post_init__(self) -> None:
        self.evicted: dict[WorkerState, list[TaskState]] = {}  # those to end, and their results to save
        self._hung: WorkerState | None = None  # it answers, and is being emptied
        self._last_end, self._ends = -math.inf, 0  # of such workers

    def to_save(self, ws: WorkerState) -> list[TaskState]:
        return self.evicted.get(ws, [])

    def stand_down(self) -> None:
        self.evicted.clear()

    async def before_start(self, ts: TaskState, worker: str) -> None:
        if _allowed() and (fence_after := self.tasks.record(ts).submission.fence_after):
            await self.nannies.lease(worker, policy.lease_seconds(fence_after, len(self.nannies.states)))

    def review(self, jobs: Sequence[Submission]) -> None:
        self.evicted.clear()
        silent = {ws for ws in self.adapter.sidelined if self.profiles.state(ws.address) == "unresponsive"}
        for ws in silent:
            if writes := [ts for ts in self.losses.writes(ws) if self._can_go_elsewhere(ts, ws)]:
                self._explain(writes, self._free(ws, writes, silent))
        self._replace_a_hung_worker(silent, any(job.fence_after for job in jobs))

    def _explain(self, writes: list[TaskState], obstacle: str) -> None:
        for ts in writes:
            if wait := self.waits.current.get(ts):
                wait.obstacle, wait.is_ending = obstacle, isinstance(obstacle, _UnderWay)

    def _hung_writes(self) -> list[TaskState]:
        """The oldest first. Those that wait for its lock look hung too, until a while after each end."""
        now, found = monotonic(), {}
        self._ends *= now < self._last_end + tuning.LONGEST_PAUSE * 2**self._ends
        for ts, wait in self.waits.current.items():
            record, began = self.tasks.peek(ts), self.agents.running(ts).get(ts.key)
            if not (wait.overdue and began and ts in self.losses.writes(wait.worker)):
                continue
            estimate, waited = self.costs.estimate(ts), now - max(began, self._last_end)
            fence_after = record.submission.fence_after or 0.0
            if estimate and policy.is_hung(waited, estimate.longest, fence_after, self._ends):
                agent = self.agents.states[wait.worker.address]
                if agent.waiting and self._can_go_elsewhere(ts, wait.worker):
                    found[ts] = not leases_of(self.scheduler, (agent.signature,)), began
        return sorted(found, key=found.__getitem__)

    def _is_clogged(self, ws: WorkerState) -> bool:
        lost = self.agents.states[ws.address].lost
        return sum(age > tuning.LONGEST_WAIT for age in lost) >= messages.most_lost(ws.nthreads)

    def _replace_a_hung_worker(self, silent: set[WorkerState], some_job_allows: bool) -> None:
        """One at a time, since the cause may be common to all."""
        writes = self._hung_writes()
        clogged = [ws for ws in self.scheduler.running if self._is_clogged(ws)] if some_job_allows else []
        hung = [ws for ws in (*(ts.processing_on for ts in writes), *clogged) if ws and ws not in silent]
        for ws in dict.fromkeys(sorted(hung, key=lambda ws: ws is not self._hung)):
            here = [ts for ts in writes if ts.processing_on is ws]
            obstacle = self._forbidden(ws, here) or self.losses.bill(ws, silent | {ws}).obstacle
            self._explain(here, obstacle or self._empty_and_end(ws, here, silent))
            if not obstacle:
                self._hung = ws
                return
        self._hung = None

    def _empty_and_end(self, ws: WorkerState, writes: list[TaskState], silent: set[WorkerState]) -> str:
        reason = "a write hangs on it" if writes else "ever more tasks hang on it"
        self.profiles.workers[ws.address].accuse("slow", reason, monotonic() + tuning.LAPSE)
        if ws not in self.adapter.sidelined:
            return "its worker is needed"
        if obstacle := self._prepare(ws, silent | {ws}):
            return obstacle
        running = map(self.scheduler.tasks.get, self.agents.states[ws.address].running)
        if any(ts in ws.processing and not (ts in writes or self.tasks.side(ts)) for ts in running):
            return "its worker's other tasks have to finish first"
        self.nannies.start(self.nannies.states[ws.address], self._fence, "answers")
        return _UnderWay("its worker is being ended")

    def _can_go_elsewhere(self, ts: TaskState, ws: WorkerState) -> bool:
        identity = self.tasks.record(ts).identity
        return self.copies.has_elsewhere(ts, ws) or bool(identity and identity.shuffles)

    def _forbidden(self, ws: WorkerState, writes: list[TaskState]) -> str:
        if not _allowed():
            return "ccam.fence-after is null on the scheduler"
        if writes and not any(self.tasks.active[ts].submission.fence_after for ts in writes):
            return "ccam.fence-after is null"
        state = self.nannies.states.get(ws.address)
        return "" if state and state.hired else "its worker has no nanny that could end it"

    def _free(self, ws: WorkerState, writes: list[TaskState], silent: set[WorkerState]) -> str:
        """Returns what the writes wait for."""
        if obstacle := self._forbidden(ws, writes):
            return obstacle
        limits = [limit for ts in writes if (limit := self.tasks.active[ts].submission.fence_after)]
        state = self.nannies.states[ws.address]
        if obstacle := self._prepare(ws, silent):
            return obstacle
        if state.out_of_reach is not None:
            if not self.nannies.lease_is_over(state):
                return _UnderWay("its host is out of reach, and its lease is running out")
            self.nannies.start(state, self._fence, "is cut off")
        elif self.profiles.workers[ws.address].silence < min(limits):
            return _UnderWay(f"its worker is ended after {min(limits):g} s of silence")
        elif state.stirred is None:
            return "its worker's nanny does not answer"
        elif state.still_for < tuning.MIN_STILL:
            return "its worker is busy, perhaps under the GIL"
        else:
            self.nannies.start(state, self._fence, "is still")
        return _UnderWay("its worker is being ended")

    def _prepare(self, ws: WorkerState, silent: set[WorkerState]) -> str:
        """Set going what would make the worker's end harmless. Empty once it is."""
        bill = self.losses.bill(ws, silent)
        if bill.obstacle:
            return bill.obstacle
        self.evicted[ws] = bill.to_save
        # The other writers may take every thread, and wait for a lock that only the fence will free.
        if leases_of(self.scheduler, (self.agents.states[ws.address].signature,)):
            for address, agent in self.agents.states.items():
                if agent.hired and self.scheduler.workers[address] not in silent:
                    self.adapter.send(address, messages.MAKE_ROOM)
        if obstacle := self.shuffles.obstacle(ws):
            return obstacle
        for ts in bill.to_save:
            if (wait := self.waits.current.get(ts)) and wait.hazard.kind != "shuffle":
                return f"its worker holds the only copy of {ts.key}, and {wait.hazard.reason}"
        # The trials' inputs come first: a shuffle's restart may be needed for them, or they may not be had.
        for ts in set(bill.to_prove).intersection(self.losses.writes(ws)):  # the others get second copies
            if not isinstance(self.costs.redo([ts], started=False), Hazard):
                self.errands.prove(ts)
        if bill.to_prove:
            return f"{bill.to_prove[0].key} has to be shown to be pure first"
        return f"{bill.to_save[0].key} has to be copied first" if bill.to_save else ""

    async def _fence(self, state: NannyState, how: Literal["is cut off", "is still", "answers"]) -> None:
        ws, agent = state.worker, self.agents.states.get(state.worker.address)
        if agent is None:
            return
        if how != "answers":
            if state.stirred if how == "is still" else self.nannies.lease_is_over(state):
                await self._end(state, agent.signature, how)
            return
        try:
            # Another client's task may have been sent to it since the last look.
            await self.adapter.ask(ws.address, messages.HALT)
            self.boundary.flush()
            if ws is self._hung and ws in self.adapter.sidelined and not self._prepare(ws, {ws}):
                self._last_end, self._ends = monotonic(), self._ends + 1
                await self._end(state, agent.signature, how)
        finally:
            self.adapter.send(ws.address, messages.GO_ON)

    async def _end(self, state: NannyState, signature: str, how: str) -> None:
        ws, since = state.worker, tuple(state.stirred or ()) if how == "is still" else None
        jobs = list(map(self.job_of, ws.processing))
        with innocent([ts for ts in ws.processing if not self.tasks.side(ts)]):
            if how == "is cut off":  # its nanny has suspended it, and is told to end it when it next asks
                message = "its lease has run out, so its writes start over elsewhere"
            elif await self.adapter.ask(state.address, nanny.FENCE, pid=ws.pid, since=since):
                message = (
                    f"ended by its nanny, so that {'its writes' if since else 'what hangs'} can start over"
                )
            else:
                return
            self.history.count_for(jobs, "fenced_workers")
            self.history.note(ws.address, message, lasting=True)
            self.deaths.free_locks(signature)
            await self.adapter.remove_worker(ws)
