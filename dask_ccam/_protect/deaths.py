"""Find out how a worker has ended: who is to blame for that, and whether its locks are free."""

from __future__ import annotations

import asyncio
import contextlib
from collections import deque
from dataclasses import dataclass

from distributed import Status
from distributed.scheduler import TaskState, WorkerState

from dask_ccam import _tuning as tuning
from dask_ccam._compat.leases import free_leases, has_leases
from dask_ccam._protect import nanny, policy
from dask_ccam._protect.nannies import Nannies
from dask_ccam._protect.peers import unless_gone
from dask_ccam._protect.stewards import Stewards
from dask_ccam._protect.worker import CLOSING
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.part import Part
from dask_ccam._scheduler.tasks import Note

_BLAME = Note[int]()  # in unexplained deaths


@dataclass(slots=True)
class Death:
    """What was known of a worker as it was removed."""

    worker: WorkerState
    signature: str
    nanny: str | None
    abrupt: bool  # it had a steward, and gave no sign of closing
    charged: dict[TaskState, int]  # its protected tasks, with what each has been charged for this
    running: list[TaskState]  # those of them that may have had a thread


@dataclass(eq=False)
class Deaths(Part, Extension):
    """A death after notice counts against no task, and one that shows no sign of a crash only in part."""

    nannies: Nannies
    stewards: Stewards

    def __post_init__(self) -> None:
        self.handlers = {CLOSING: lambda worker: self._closing.append(worker)}
        self._closing: deque[str] = deque(maxlen=tuning.HISTORY)
        self._dead: deque[str] = deque(maxlen=tuning.HISTORY)  # the signatures on their leases
        self._inquests: set[asyncio.Future[None]] = set()

    def free_locks(self, signature: str) -> None:
        self._dead.append(signature)
        self.tick()

    def tick(self) -> None:
        if self._dead:  # a lease may yet be granted to a request that one of them had made
            free_leases(self.scheduler, tuple(self._dead))

    def worker_leaving(self, ws: WorkerState, expected: bool) -> list[TaskState]:
        if (agent := self.agents.states.get(ws.address)) is None:
            return []
        records = ((ts, self.tasks.active.get(ts)) for ts in ws.processing)
        ours = [ts for ts, record in records if record and record.submission.whole and not record.side]
        tried = [] if expected else [ts for ts in ours if ts.suspicious >= 0]  # which a fence's are not
        allowed, noticed = self.scheduler.allowed_failures, ws.status == Status.closing_gracefully
        doomed = {ts for ts in tried if not noticed and policy.may_fail(self._blame(ts), allowed)}
        for ts in doomed:
            ts.suspicious = max(ts.suspicious, allowed)
        charged = dict.fromkeys((ts for ts in tried if ts not in doomed), 0)
        if charged or has_leases(self.scheduler):
            state = self.nannies.states.get(ws.address)
            abrupt = self.stewards.serves(ws.address) and ws.status != Status.closing
            watcher = state.address if state and state.hired else None
            death = Death(ws, agent.signature, watcher, abrupt, charged, self._running(ws, list(charged)))
            self._charge(death, [] if noticed else list(charged), 1)
            if ws.memory_limit and ws.metrics.get("memory", 0) > tuning.NEARLY_FULL * ws.memory_limit:
                self._charge(death, [] if noticed else death.running, tuning.UNEXPLAINED_DEATHS)
            self._inquests.add(inquest := asyncio.ensure_future(self._hold_inquest(death)))
            inquest.add_done_callback(self._inquests.discard)
        return [ts for ts in ours if ts not in doomed]

    def _blame(self, ts: TaskState) -> int:
        return max(self.tasks.peek(ts).notes.get(_BLAME) or 0, ts.suspicious * tuning.UNEXPLAINED_DEATHS)

    def _running(self, ws: WorkerState, tasks: list[TaskState]) -> list[TaskState]:
        """A task can end its worker before any pulse has shown it, or before it starts, by its inputs."""
        seen = [ts for ts in ws.processing if ts.key in self.agents.states[ws.address].running]
        if any(side and side.repeats for side in map(self.tasks.side, seen)):
            return []  # it may have been one of the plugin's own
        full = len(seen) >= ws.nthreads
        return [
            ts for ts in tasks if (ts in seen if full else not self.tasks.peek(ts).awaits_permit)
        ] or tasks

    def _charge(self, death: Death, tasks: list[TaskState], blame: int) -> None:
        for ts in tasks:
            if (record := self.tasks.records.get(ts)) and blame > death.charged[ts]:
                record.notes[_BLAME] = self._blame(ts) + blame - death.charged[ts]
                death.charged[ts] = blame

    async def _hold_inquest(self, death: Death) -> None:
        ws, fate = death.worker, None
        with contextlib.suppress(Exception):  # its nanny may have gone with it
            if death.nanny:
                fate = await self._ask_nanny(death.nanny, ws)
        with contextlib.suppress(ValueError):  # its address has no port
            if not fate and death.abrupt and await self._has_no_process(ws.address):
                fate = "killed"
        if fate:
            self.free_locks(death.signature)
        if fate in ("crashed", "exhausted") and (fate == "exhausted" or any(death.charged.values())):
            self._charge(death, death.running, tuning.UNEXPLAINED_DEATHS)
        for ts in death.charged:
            ts.suspicious = self._blame(ts) // tuning.UNEXPLAINED_DEATHS

    async def _ask_nanny(self, address: str, ws: WorkerState) -> policy.Fate | None:
        async def is_gone() -> bool:
            return await nanny.probe(address) != "open"

        asking = self.adapter.ask(address, nanny.FATE, worker=ws.address, pid=ws.pid)
        return await unless_gone(asking, is_gone)

    async def _has_no_process(self, address: str) -> bool:
        """A worker that closes its port while a task runs says so first."""
        for _ in range(tuning.MAX_MISHAPS):
            if await nanny.probe(address) == "refused":
                return address not in self._closing
            await asyncio.sleep(tuning.RETRY_PAUSE)
        return False

    def close(self) -> None:
        for inquest in self._inquests:
            inquest.cancel()
