"""The scheduler's end of the nannies' agents: what they know of silent workers, and their leases."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from distributed.comm import get_address_host
from distributed.metrics import monotonic
from distributed.scheduler import WorkerState

from dask_ccam._compat.scheduler import SchedulerAdapter
from dask_ccam._protect import nanny, policy
from dask_ccam._protect.policy import Activity
from dask_ccam._protocol import messages
from dask_ccam._scheduler.boundary import ErrorBoundary
from dask_ccam._scheduler.health.profiles import Profiles

SAMPLE = 0.05  # seconds between two readings of a late worker's counters
SLOW_SAMPLE = 0.25  # once it has been found silent
MIN_STILL = 0.2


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
    renewed: float = 0.0  # when it was last sent a renewal
    clock_offset: float = 0.0  # its clock is at least so far ahead
    out_of_reach: float | None = None  # since when
    jobs: dict[str, asyncio.Future[None]] = field(default_factory=dict)


class Nannies:
    """Puts an agent on each nanny, asks it about a late worker, and renews its lease."""

    def __init__(self, adapter: SchedulerAdapter, profiles: Profiles, boundary: ErrorBoundary) -> None:
        self.states: dict[str, NannyState] = {}  # by the worker's address
        self._adapter, self._profiles, self._boundary = adapter, profiles, boundary
        self._dismissals: set[asyncio.Future[Any]] = set()

    def add(self, ws: WorkerState) -> None:
        if ws.nanny and ws.address not in self.states:
            state = self.states[ws.address] = NannyState(ws, ws.nanny)
            self.start(state, self._hire)

    def remove(self, address: str) -> None:
        if state := self.states.pop(address, None):
            for name, job in state.jobs.items():
                if name != "_fence":  # the worker's end is what that waits for
                    job.cancel()

    def dismiss(self) -> None:
        for address, state in list(self.states.items()):
            self.remove(address)
            if state.hired:
                self._dismissals.add(job := asyncio.ensure_future(self._dismiss(state)))
                job.add_done_callback(self._dismissals.discard)

    def start(self, state: NannyState, job: Callable[..., Coroutine[Any, Any, None]], *args: Any) -> None:
        """Run `job` unless it is running for this nanny. One that loses its connection just ends."""

        async def run() -> None:
            try:
                await job(state, *args)
            except OSError:
                await asyncio.sleep(SLOW_SAMPLE)
            except Exception as error:
                self._boundary.failed(error)
            finally:
                del state.jobs[job.__name__]

        if job.__name__ not in state.jobs:
            state.jobs[job.__name__] = asyncio.ensure_future(run())

    async def _hire(self, state: NannyState) -> None:
        while not (state.hired or state.error):
            try:
                await self._adapter.add_plugin(state.address, nanny.NannyAgent())
                await self._renew(state, 0.0)
                state.hired = True
            except OSError:
                await asyncio.sleep(0.5)
            except Exception as error:
                state.error = repr(error)

    async def _dismiss(self, state: NannyState) -> None:
        with contextlib.suppress(OSError, RuntimeError):  # the scheduler may be closing
            await self._adapter.ask(state.address, "plugin_remove", name=messages.NAME)

    def is_remote(self, state: NannyState) -> bool:
        return get_address_host(state.address) != get_address_host(self._adapter.scheduler.address)

    def renew(self, state: NannyState, seconds: float) -> None:
        self.start(state, self._renew, seconds)

    async def _renew(self, state: NannyState, seconds: float) -> None:
        # Until it answers it may hold either lease, and the longer one is the one to wait for.
        state.lease = max(state.lease, seconds) if state.lease and seconds else 0.0
        state.renewed = monotonic()
        clock = await self._adapter.ask(
            state.address,
            nanny.RENEW,
            worker=state.worker.address,
            start=state.renewed + state.clock_offset,  # so a renewal gains nothing by arriving late
            seconds=seconds,
        )
        state.lease, state.clock_offset, state.out_of_reach = seconds, clock - monotonic(), None

    def look_into(self, state: NannyState, is_late: Callable[[], bool], excuse: float) -> None:
        """Find out why a worker is late, for as long as it is."""
        self.start(state, self._sample, is_late, monotonic() + excuse)
        if state.lease:
            self.start(state, self._probe, is_late)

    async def _sample(self, state: NannyState, is_late: Callable[[], bool], excused_until: float) -> None:
        worker, before, excused = state.worker.address, None, 0.0
        try:
            # A worker that is only excused has still not been heard from.
            while is_late() or self._profiles.workers[worker].heard == excused:
                if not (reading := await self._adapter.ask(state.address, nanny.ACTIVITY, worker=worker)):
                    return
                now = Activity(*reading)
                if state.stirred is None or not policy.is_still(state.stirred, now):
                    state.stirred = now
                state.still_for = now.clock - state.stirred.clock
                if before and policy.waits_for_the_gil(before, now) and monotonic() < excused_until:
                    self._profiles.hear(excused := monotonic(), worker)
                before = now
                await asyncio.sleep(SLOW_SAMPLE if self._profiles.state(worker) == "unresponsive" else SAMPLE)
        finally:
            state.stirred, state.still_for = None, 0.0

    async def _probe(self, state: NannyState, is_late: Callable[[], bool]) -> None:
        try:
            while is_late():
                asked = monotonic()
                if await nanny.reachable(state.address):
                    state.out_of_reach = None
                    await asyncio.sleep(nanny.PROBE_TIMEOUT)
                else:
                    state.out_of_reach = state.out_of_reach or asked
                    await asyncio.sleep(0.01)
        finally:
            state.out_of_reach = None

    def lease_is_over(self, state: NannyState) -> bool:
        if not state.lease or state.out_of_reach is None:
            return False
        contact = max(state.out_of_reach, state.renewed, self._profiles.workers[state.worker.address].heard)
        return policy.lease_is_over(monotonic() - contact, state.lease)
