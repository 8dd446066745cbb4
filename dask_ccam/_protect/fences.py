"""Free a write that has started on a silent worker, by making sure that its process never goes on."""

from __future__ import annotations

from dataclasses import dataclass

from distributed.scheduler import TaskState, WorkerState

from dask_ccam import _tuning as tuning
from dask_ccam._compat.leases import free_leases, leases_of
from dask_ccam._config import read_seconds
from dask_ccam._protect import nanny, policy
from dask_ccam._protect.errands import Errands
from dask_ccam._protect.losses import Losses
from dask_ccam._protect.nannies import Nannies, NannyState
from dask_ccam._protect.shuffles import Shuffles
from dask_ccam._protocol import messages
from dask_ccam._scheduler.effects.policy import Hazard
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.part import Part
from dask_ccam._scheduler.rescue.rescuer import Rescuer
from dask_ccam._scheduler.rescue.waits import Waits


def _allowed() -> bool:
    """By the scheduler's own setting."""
    try:
        return read_seconds("fence-after") is not None
    except ValueError:
        return False


@dataclass(eq=False)
class Fences(Part, Extension):
    """Has a silent worker ended by its nanny, or waits out its lease, once that is known to be harmless."""

    rescuer: Rescuer
    waits: Waits
    nannies: Nannies
    losses: Losses
    shuffles: Shuffles
    errands: Errands

    def __post_init__(self) -> None:
        self._signatures: tuple[str, ...] = ()  # of the fenced workers
        self.evicted: dict[WorkerState, list[TaskState]] = {}  # those to end, and their results to save

    def to_save(self, ws: WorkerState) -> list[TaskState]:
        return self.evicted.get(ws, [])

    def stand_down(self) -> None:
        self.evicted.clear()

    async def before_start(self, ts: TaskState, worker: str) -> None:
        if _allowed() and (fence_after := self.tasks.record(ts).submission.fence_after):
            await self.nannies.lease(worker, policy.lease_seconds(fence_after, len(self.nannies.states)))

    def review(self) -> None:
        self.evicted.clear()
        if self._signatures:  # also those that are granted only now, to a request of one that is dead
            free_leases(self.scheduler, self._signatures)
        silent = {ws for ws in self.adapter.sidelined if self.profiles.state(ws.address) == "unresponsive"}
        for ws in silent:
            if writes := [ts for ts in self.losses.writes(ws) if self._can_go_elsewhere(ts, ws)]:
                obstacle = self._free(ws, writes, silent)
                for ts in writes:
                    if wait := self.waits.current.get(ts):
                        wait.obstacle = obstacle

    def _can_go_elsewhere(self, ts: TaskState, ws: WorkerState) -> bool:
        identity = self.tasks.record(ts).identity
        return self.rescuer.has_elsewhere(ts, ws) or bool(identity and identity.shuffles)

    def _free(self, ws: WorkerState, writes: list[TaskState], silent: set[WorkerState]) -> str:
        """Returns what the writes wait for."""
        limits = [limit for ts in writes if (limit := self.tasks.active[ts].submission.fence_after)]
        if not _allowed():
            return "ccam.fence-after is null on the scheduler"
        if not limits:
            return "ccam.fence-after is null"
        state = self.nannies.states.get(ws.address)
        if state is None or not state.hired:
            return "its worker has no nanny that could end it"
        if obstacle := self._prepare(ws, silent):
            return obstacle
        if state.out_of_reach is not None:
            if not self.nannies.lease_is_over(state):
                return "its host is out of reach, and its lease is running out"
            self.nannies.start(state, self._fence, False)
        elif self.profiles.workers[ws.address].silence < min(limits):
            return f"its worker is ended after {min(limits):g} s of silence"
        elif state.stirred is None:
            return "its worker's nanny does not answer"
        elif state.still_for < tuning.MIN_STILL:
            return "its worker is busy, perhaps under the GIL"
        else:
            self.nannies.start(state, self._fence, True)
        return "its worker is being ended"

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

    async def _fence(self, state: NannyState, reachable: bool) -> None:
        ws, agent = state.worker, self.agents.states.get(state.worker.address)
        if agent is None or not (state.stirred if reachable else self.nannies.lease_is_over(state)):
            return
        with self.adapter.innocent([ts for ts in ws.processing if not self.tasks.side(ts)]):
            if not reachable:  # its nanny has suspended it, and is told to end it when it next asks
                message = "its lease has run out, so its writes start over elsewhere"
            elif await self.adapter.ask(
                state.address, nanny.FENCE, pid=ws.pid, since=tuple(state.stirred or ())
            ):
                message = "ended by its nanny, so that its writes can start over"
            else:
                return
            self.history.totals["fenced_workers"] += 1
            self.history.note(ws.address, message)
            self._signatures += (agent.signature,)
            await self.adapter.remove_worker(ws)
