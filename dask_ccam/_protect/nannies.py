"""The scheduler's end of the nannies' agents: what they know of silent workers, and their leases."""

from __future__ import annotations

import asyncio
import contextlib
import math
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from distributed.comm import get_address_host
from distributed.scheduler import WorkerState

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._protect import nanny, policy
from dask_ccam._protect.losses import Losses
from dask_ccam._protect.policy import Activity
from dask_ccam._protocol import messages
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.part import Part


@dataclass(eq=False)
class NannyState:
    """One worker's nanny, and what it said last."""

    worker: WorkerState
    address: str
    hired: bool = False
    error: str = ""
    stirred: Activity | None = None  # the reading since which its worker has been still
    still_for: float = 0.0
    lease: float = 0.0  # the seconds that it is known to hold
    renewed: float = 0.0  # when it was last granted them
    offer: float = 0.0  # the seconds that it is granted when it asks
    wanted_until: float = 0.0
    hopeless: bool = False  # a write has waited for its lease in vain
    out_of_reach: float | None = None  # since when
    jobs: dict[str, asyncio.Future[None]] = field(default_factory=dict)


@dataclass(eq=False)
class Nannies(Part, Extension):
    """Puts an agent on each nanny, asks it about a late worker, and grants its lease."""

    losses: Losses

    def __post_init__(self) -> None:
        self.states: dict[str, NannyState] = {}  # by the worker's address
        self._dismissals: set[asyncio.Future[Any]] = set()

    def add(self, ws: WorkerState) -> None:
        if ws.nanny and ws.address not in self.states:
            state = self.states[ws.address] = NannyState(ws, ws.nanny)
            self.start(state, self._hire)

    def worker_removed(self, address: str) -> None:
        if state := self.states.pop(address, None):
            for name, job in state.jobs.items():
                if name != "_fence":  # the worker's end is what that waits for
                    job.cancel()

    def close(self) -> None:
        for address, state in list(self.states.items()):
            self.worker_removed(address)
            if state.hired:
                self._dismissals.add(job := asyncio.ensure_future(self._dismiss(state)))
                job.add_done_callback(self._dismissals.discard)

    def start(self, state: NannyState, job: Callable[..., Coroutine[Any, Any, None]], *args: Any) -> None:
        """Run `job` unless it is running for this nanny. One that loses its connection just ends."""

        async def run() -> None:
            try:
                await job(state, *args)
            except OSError:
                await asyncio.sleep(tuning.SLOW_TICK)
            except Exception as error:
                self.boundary.failed(error)
            finally:
                del state.jobs[job.__name__]

        if job.__name__ not in state.jobs:
            state.jobs[job.__name__] = asyncio.ensure_future(run())

    async def _hire(self, state: NannyState) -> None:
        try:
            await self.adapter.add_plugin(state.address, nanny.NannyAgent())
            state.hired = True
        except Exception as error:
            state.error = repr(error)

    async def _dismiss(self, state: NannyState) -> None:
        with contextlib.suppress(OSError, RuntimeError):  # the scheduler may be closing
            await self.adapter.ask(state.address, "plugin_remove", name=messages.NAME)

    def is_remote(self, state: NannyState) -> bool:
        return get_address_host(state.address) != get_address_host(self.scheduler.address)

    async def lease(self, worker: str, seconds: float) -> None:
        """See to it that a worker on another host is suspended if it is cut off for so long."""
        state = self.states.get(worker)
        if state is None or state.error or not self.is_remote(state):
            return
        state.offer = min(seconds, state.offer) if state.lease else seconds
        state.wanted_until = monotonic() + tuning.LEASE_LINGER
        if not state.lease:
            self.start(state, self._lease)
            if not state.hopeless:
                await asyncio.wait([state.jobs["_lease"]], timeout=tuning.LONGEST_WAIT)
                state.hopeless = not state.lease

    async def _lease(self, state: NannyState) -> None:
        if hiring := state.jobs.get("_hire"):
            await asyncio.wait([hiring])
        ws, seconds = state.worker, state.offer
        state.wanted_until = math.inf
        # It stays for good: a suspended worker depends on it.
        self.scheduler.handlers[nanny.RENEW] = self._renew
        try:
            if state.hired and await self.adapter.ask(
                state.address, nanny.LEASE, worker=ws.address, pid=ws.pid, seconds=seconds
            ):
                state.lease, state.renewed, state.hopeless = seconds, monotonic(), False
        finally:
            state.wanted_until = monotonic() + tuning.LEASE_LINGER

    def _renew(self, worker: str, pid: int) -> float:
        """The verdict on a worker whose nanny asks."""
        ws, state = self.scheduler.workers.get(worker), self.states.get(worker)
        if ws is None or ws.pid != pid:
            return nanny.END
        if state is None:
            return 0.0
        wanted = monotonic() < state.wanted_until or bool(self.losses.writes(ws))
        # If the answer is lost, the nanny still has the longer lease.
        state.lease = max(state.lease, state.offer) if wanted else 0.0
        state.renewed, state.out_of_reach = monotonic(), None
        return state.offer if wanted else 0.0

    def look_into(self, state: NannyState, is_late: Callable[[], bool], excuse: float) -> None:
        """Find out why a worker is late, for as long as it is."""
        self.start(state, self._sample, is_late, monotonic() + excuse)
        if state.lease:
            self.start(state, self._probe, is_late)

    async def _sample(self, state: NannyState, is_late: Callable[[], bool], excused_until: float) -> None:
        worker, before, excused = state.worker.address, None, 0.0
        try:
            # A worker that is only excused has still not been heard from.
            while is_late() or self.profiles.workers[worker].heard == excused:
                if not (
                    reading := await self.adapter.ask(state.address, nanny.ACTIVITY, pid=state.worker.pid)
                ):
                    return
                now = Activity(*reading)
                if state.stirred is None or not policy.is_still(state.stirred, now):
                    state.stirred = now
                state.still_for = now.clock - state.stirred.clock
                if before and policy.waits_for_the_gil(before, now) and monotonic() < excused_until:
                    self.profiles.hear(excused := monotonic(), worker)
                before = now
                await asyncio.sleep(
                    tuning.SLOW_TICK if self.profiles.state(worker) == "unresponsive" else tuning.TICK
                )
        finally:
            state.stirred, state.still_for = None, 0.0

    async def _probe(self, state: NannyState, is_late: Callable[[], bool]) -> None:
        try:
            while is_late():
                asked = monotonic()
                if await nanny.probe(state.address) != "silent":
                    state.out_of_reach = None
                    await asyncio.sleep(tuning.KNOCK_TIMEOUT)
                else:
                    state.out_of_reach = state.out_of_reach or asked
                    await asyncio.sleep(0.01)
        finally:
            state.out_of_reach = None

    def lease_is_over(self, state: NannyState) -> bool:
        if not state.lease or state.out_of_reach is None:
            return False
        contact = max(state.out_of_reach, state.renewed, self.profiles.workers[state.worker.address].heard)
        return policy.lease_is_over(monotonic() - contact, state.lease)
