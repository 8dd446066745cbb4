"""Free a write that has started on a silent worker, by making sure that its process is dead."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from distributed.metrics import monotonic, time
from distributed.scheduler import TaskState, WorkerState

from dask_ccam._compat.scheduler import SchedulerAdapter
from dask_ccam._protect import nanny, policy
from dask_ccam._protect.losses import Losses
from dask_ccam._protect.nannies import MIN_STILL, Nannies, NannyState
from dask_ccam._protect.shuffles import Shuffles
from dask_ccam._scheduler.effects.hazards import Hazards
from dask_ccam._scheduler.effects.permits import Permits
from dask_ccam._scheduler.health.profiles import Profiles
from dask_ccam._scheduler.history import History
from dask_ccam._scheduler.rescue.rescuer import Rescuer
from dask_ccam._scheduler.rescue.waits import Waits
from dask_ccam._scheduler.tasks import TrackedTasks


@dataclass(eq=False)
class Fences:
    """Has a silent worker ended by its nanny, or waits out its lease, where that frees a write."""

    adapter: SchedulerAdapter
    tasks: TrackedTasks
    profiles: Profiles
    hazards: Hazards
    permits: Permits
    rescuer: Rescuer
    waits: Waits
    history: History
    nannies: Nannies
    losses: Losses
    shuffles: Shuffles

    def review(self) -> None:
        silent = {ws for ws in self.adapter.sidelined if self.profiles.state(ws.address) == "unresponsive"}
        for ws in silent:
            writes = self._writes(ws)
            if not writes:
                continue
            saving = self._save_receipts(ws, silent)
            limits = [limit for ts in writes if (limit := self.tasks.active[ts].submission.fence_after)]
            obstacle = (
                self._free(ws, writes, min(limits), silent, saving) if limits else "ccam.fence-after is null"
            )
            for ts in writes:
                if wait := self.waits.current.get(ts):
                    wait.obstacle = obstacle

    def _writes(self, ws: WorkerState) -> list[TaskState]:
        """The protected tasks that could go on elsewhere, were their attempts here known to be over."""
        tasks = self.adapter.scheduler.tasks
        started = [ts for ts in ws.processing if not self.tasks.record(ts).awaits_permit]
        cancelled = [
            tasks.get(key) for key, (worker, _) in self.permits.earlier.items() if worker == ws.address
        ]
        return [
            ts
            for ts in (*started, *cancelled)
            if ts
            and (record := self.tasks.active.get(ts))
            and record.submission.whole
            and (hazard := self.hazards.of(ts))
            and hazard.kind == "effects"
            and (self.rescuer.has_elsewhere(ts, ws) or (record.identity and record.identity.shuffles))
        ]

    def _save_receipts(self, ws: WorkerState, silent: Collection[WorkerState]) -> bool:
        """Put finished writes' results on other workers, or Dask would repeat them when this one is gone."""
        stranded = [
            ts
            for ts in self.losses.only_on(ws, silent)
            if (record := self.tasks.records.get(ts))
            and record.receipt
            and (ts.who_wants or ts.waiters)
            and self.losses.repeats_effects(ts)
        ]
        for ts in stranded:
            self.rescuer.copy(ts, ws)
        return bool(stranded)

    def _free(
        self, ws: WorkerState, writes: list[TaskState], limit: float, silent: set[WorkerState], saving: bool
    ) -> str:
        """Returns what the writes wait for."""
        state = self.nannies.states.get(ws.address)
        if state is None or not state.hired:
            return "its worker has no nanny that could end it"
        if obstacle := self.losses.obstacle(ws, silent):
            if not state.lease:
                return obstacle
        elif state.out_of_reach is None:
            if (
                self.profiles.workers[ws.address].silence < limit
                or saving
                or self.shuffles.writing_beside(ws)
            ):
                return f"its worker is ended after {limit:g} s of silence"
            if state.stirred is None:
                return "its worker's nanny does not answer"
            if state.still_for < MIN_STILL:
                return "its worker is busy, perhaps under the GIL"
            self.nannies.start(state, self._fence)
            return "its worker is being ended"
        if state.out_of_reach is None:
            return obstacle
        # The nanny ends only a worker that holds a permit.
        leased = [ts for ts in writes if ts.processing_on is not ws or self.tasks.active[ts].permitted]
        if not (state.lease and leased):
            return "its host is out of reach, and it has no lease"
        if self.nannies.lease_is_over(state):
            self._count(ws, "its lease has run out, so its writes are repeated elsewhere")
            self.permits.revoke(ws)
            # One that is part of a shuffle comes back to this worker, until the shuffle restarts.
            self.adapter.redo([ts for ts in leased if ts.processing_on is ws])
        return "its host is out of reach, and its lease is running out"

    async def _fence(self, state: NannyState) -> None:
        ws = state.worker
        assert state.stirred
        with self.adapter.innocent([ts for ts in ws.processing if not self.tasks.side(ts)]):
            if await self.adapter.ask(
                state.address, nanny.FENCE, worker=ws.address, since=tuple(state.stirred)
            ):
                self._count(ws, "ended by its nanny, so that its writes can be repeated")
                await self.adapter.remove_worker(ws)

    def _count(self, ws: WorkerState, message: str) -> None:
        self.history.totals["fenced_workers"] += 1
        self.history.note(time(), ws.address, message)

    def renew_leases(self, fence_after: float | None) -> None:
        """Give a lease to each nanny on another host whose worker may be ended, and take the others' back."""
        scheduler, now = self.adapter.scheduler, monotonic()
        seconds = policy.lease_seconds(fence_after, len(self.nannies.states)) if fence_after else 0.0
        for state in self.nannies.states.values():
            due = now > state.renewed + seconds / policy.RENEWALS
            if not (state.hired and due and (seconds or state.lease)) or "_renew" in state.jobs:
                continue
            if self.nannies.is_remote(state):
                host = {scheduler.workers[w] for w in scheduler.host_info[state.worker.host]["addresses"]}
                spare = len(host) < len(scheduler.workers) and not self.losses.obstacle(state.worker, host)
                self.nannies.renew(state, seconds if spare else 0.0)
