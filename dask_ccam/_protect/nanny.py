"""The agent on a nanny: it tells a busy worker from a stopped one, and ends a worker when told or cut off."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from time import monotonic

import psutil
from distributed import Nanny, NannyPlugin
from distributed.comm import get_address_host_port

from dask_ccam._protect import policy
from dask_ccam._protect.policy import Activity
from dask_ccam._protocol import messages

logger = logging.getLogger(__name__)

ACTIVITY = "ccam_activity"
FENCE = "ccam_fence"
RENEW = "ccam_renew"

PROBE_TIMEOUT = 0.5
POLL = 0.1
WORKER_TIMEOUT = 0.2


async def reachable(address: str) -> bool:
    """Whether the host answers. Its kernel does so even while the process is busy or stopped."""
    try:
        async with asyncio.timeout(PROBE_TIMEOUT):
            _, writer = await asyncio.open_connection(*get_address_host_port(address))
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    writer.close()
    return True


def _has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def end(worker: psutil.Process) -> None:
    """Kill a worker, and first whatever it has started, since its own end tells the scheduler to go on."""
    with contextlib.suppress(psutil.NoSuchProcess):
        worker.suspend()
        while children := [child for child in worker.children(recursive=True) if not _has_ended(child)]:
            await _kill(children)
    await _kill([worker])


async def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    while not all(map(_has_ended, processes)):
        await asyncio.sleep(0.005)


class NannyAgent(NannyPlugin):
    """Answers for a worker that cannot, and holds its lease."""

    name = messages.NAME

    def setup(self, nanny: Nanny) -> None:
        if earlier := nanny.handlers.get(RENEW):  # the nanny has outlived a worker, and that one's lease
            earlier("", 0.0, 0.0)
        self._nanny = nanny
        self._lease: asyncio.Future[None] | None = None
        nanny.handlers.update({ACTIVITY: self._activity, FENCE: self._fence, RENEW: self._renew})

    def teardown(self, nanny: Nanny) -> None:
        self._renew("", 0.0, 0.0)
        for name in (ACTIVITY, FENCE, RENEW):
            nanny.handlers.pop(name, None)

    def _process(self, worker: str) -> psutil.Process | None:
        """None once another worker has taken that one's place."""
        if self._nanny.worker_address != worker or not (pid := self._nanny.pid):
            return None
        try:
            return psutil.Process(pid)
        except psutil.NoSuchProcess:
            return None

    def _activity(self, worker: str) -> tuple[float, float, int] | None:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process := self._process(worker):
                return monotonic(), sum(process.cpu_times()[:2]), sum(process.num_ctx_switches())
        return None

    async def _fence(self, worker: str, since: tuple[float, float, int]) -> bool:
        """End the worker, unless it has stirred `since`."""
        process, now = self._process(worker), self._activity(worker)
        if not (process and now and policy.is_still(Activity(*since), Activity(*now))):
            return False
        logger.warning("Ending worker %s: it is silent in the middle of a write", worker)
        await end(process)
        return True

    def _renew(self, worker: str, start: float, seconds: float) -> float:
        """Hold a lease from `start`, or none if it has no `seconds`. Returns the clock that `start` is on."""
        if self._lease:
            self._lease.cancel()
        self._lease = asyncio.ensure_future(self._hold(worker, start, seconds)) if seconds else None
        return monotonic()

    async def _hold(self, worker: str, start: float, seconds: float) -> None:
        # A scheduler that is only busy takes nobody for dead, so the lease lasts while its host answers.
        while process := self._process(worker):
            await asyncio.sleep(start + seconds / 2 - monotonic())
            asked = monotonic()
            if not await reachable(self._nanny.scheduler_addr):
                break
            start = asked
        await asyncio.sleep(start + seconds - monotonic())
        while process := self._process(worker):
            if await self._may_be_writing(worker, seconds):
                logger.warning("Ending worker %s: it has lost the scheduler in the middle of a write", worker)
                await asyncio.shield(end(process))
            await asyncio.sleep(POLL)

    async def _may_be_writing(self, worker: str, seconds: float) -> bool:
        """A newer permit shows that the scheduler was in reach then, and is as good as a renewal."""
        try:
            async with asyncio.timeout(WORKER_TIMEOUT):
                age = await getattr(self._nanny.rpc(worker), messages.PERMIT_AGE)()
        except OSError:
            return True
        return age is not None and age >= seconds
