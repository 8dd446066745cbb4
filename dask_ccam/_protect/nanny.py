"""The agent on a nanny: it sees how its worker fares, suspends it when cut off, and ends it when told."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import re
from typing import Literal

import psutil
from distributed import Nanny, NannyPlugin
from distributed.comm import get_address_host_port

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._compat.nanny import was_ended_for_memory, watch_exits
from dask_ccam._compat.patches import Patches
from dask_ccam._protect import policy, signals
from dask_ccam._protect.policy import Activity
from dask_ccam._protocol import messages

logger = logging.getLogger(__name__)

ACTIVITY = "ccam_activity"
FATE = "ccam_fate"
FENCE = "ccam_fence"
LEASE = "ccam_lease"
RENEW = "ccam_renew"  # to the scheduler, which answers with seconds, with 0 for no more, or with END
END = -1.0


_ZARR_SCRAP = re.compile(r"\.[0-9a-f]{32}\.partial$")  # a chunk that it has yet to rename


async def probe(address: str) -> Literal["open", "refused", "silent"]:
    """A host's kernel answers even while the process is busy or stopped."""
    try:
        async with asyncio.timeout(tuning.KNOCK_TIMEOUT):
            _, writer = await asyncio.open_connection(*get_address_host_port(address))
    except OSError as error:
        return "refused" if isinstance(error, ConnectionRefusedError) else "silent"
    writer.close()
    return "open"


def _has_ended(process: psutil.Process) -> bool:
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def end(worker: psutil.Process) -> None:
    """Kill a worker, and first whatever it has started, since its own end tells the scheduler to go on."""
    scraps = []
    with contextlib.suppress(psutil.NoSuchProcess, psutil.AccessDenied):
        worker.suspend()
        while children := [child for child in worker.children(recursive=True) if not _has_ended(child)]:
            await _kill(children)
        scraps = [file.path for file in worker.open_files() if _ZARR_SCRAP.search(file.path)]
    await _kill([worker])
    for path in scraps:
        with contextlib.suppress(OSError):
            os.remove(path)


async def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    while not all(map(_has_ended, processes)):
        await asyncio.sleep(0.005)


def _suspend(worker: psutil.Process) -> list[psutil.Process]:
    """With whatever it has started."""
    stopped: list[psutil.Process] = []
    with contextlib.suppress(psutil.NoSuchProcess):
        while running := [each for each in (worker, *worker.children(recursive=True)) if each not in stopped]:
            for process in running:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()
            stopped += running
    return stopped


class NannyAgent(NannyPlugin):
    """Answers for a worker that cannot, and holds its lease."""

    name = messages.NAME

    def setup(self, nanny: Nanny) -> None:
        # A nanny replaces a plugin without tearing it down.
        if before := getattr(nanny.handlers.get(FATE), "__self__", None):
            before.teardown(nanny)
        self._nanny = nanny
        self._lease: asyncio.Future[None] | None = None
        self._suspended: list[psutil.Process] = []
        self._exits: dict[str | None, int] = {}  # the code of the last one, by its worker's address
        self._patches = Patches()
        handlers = {ACTIVITY: self._activity, FATE: self._fate, FENCE: self._fence, LEASE: self._take_lease}
        for name, handler in handlers.items():
            self._patches.put(nanny.handlers, name, handler)
        watch_exits(nanny, self._patches, lambda code: setattr(self, "_exits", {nanny.worker_address: code}))
        signals.listen(self)

    def teardown(self, nanny: Nanny) -> None:
        """A lease outlives the agent, since only the scheduler's answer may end it."""
        self._patches.undo()
        signals.stop_listening(self)

    async def take_notice(self, seconds: float) -> None:
        nanny = self._nanny
        nanny.close_gracefully(reason="notice")  # or it would replace a worker that has had the signal too
        if nanny.worker_address and not await signals.drain(nanny.scheduler, nanny.worker_address, seconds):
            self.end_at_once()  # Dask would wait for its tasks, which have started over elsewhere

    def end_at_once(self) -> None:
        with contextlib.suppress(psutil.NoSuchProcess):
            if pid := self._nanny.pid:
                psutil.Process(pid).kill()

    async def _fate(self, worker: str, pid: int) -> policy.Fate | None:
        """None if the worker lives on."""
        deadline = monotonic() + tuning.LONGEST_PAUSE
        while worker not in self._exits and monotonic() < deadline:
            await asyncio.sleep(tuning.TICK / 4)
        if worker not in self._exits:
            return None
        return "exhausted" if was_ended_for_memory(self._nanny, pid) else policy.fate(self._exits[worker])

    def _process(self, pid: int) -> psutil.Process | None:
        """None once another worker has taken that one's place."""
        try:
            return psutil.Process(pid) if self._nanny.pid == pid else None
        except psutil.NoSuchProcess:
            return None

    def _activity(self, pid: int) -> tuple[float, float, int] | None:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process := self._process(pid):
                return monotonic(), sum(process.cpu_times()[:2]), sum(process.num_ctx_switches())
        return None

    async def _fence(self, pid: int, since: tuple[float, float, int] | None) -> bool:
        """End the worker, unless it has stirred `since` or stands still only for want of a renewal."""
        process, now = self._process(pid), self._activity(pid)
        if self._suspended or not (process and now):
            return False
        if since and not policy.is_still(Activity(*since), Activity(*now)):
            return False
        why = "it is silent in the middle of a write" if since else "its tasks hang"
        logger.warning("Ending worker %s: %s", self._nanny.worker_address, why)
        await end(process)
        return True

    def _take_lease(self, worker: str, pid: int, seconds: float) -> bool:
        if (process := self._process(pid)) is None:
            return False
        if self._lease:
            self._lease.cancel()
        self._suspended = [each for each in self._suspended if not _has_ended(each)]  # of an earlier worker
        self._lease = asyncio.ensure_future(self._hold(worker, process, seconds))
        return True

    async def _hold(self, worker: str, process: psutil.Process, seconds: float) -> None:
        expiry = monotonic() + seconds
        while seconds > 0 and not _has_ended(process):
            if not self._suspended:
                await asyncio.sleep(min(seconds / tuning.RENEWALS, expiry - monotonic()))
            renewal = asyncio.ensure_future(self._renew(worker, process))
            try:
                await asyncio.wait([renewal], timeout=max(0.0, expiry - monotonic()))
                if not (renewal.done() or self._suspended):
                    logger.warning(
                        "Suspending worker %s until the scheduler answers: it may be writing", worker
                    )
                    self._suspended = _suspend(process)
                asked, seconds = await renewal
            finally:
                renewal.cancel()
            expiry = asked + seconds  # so an answer gains nothing by arriving late
            if seconds == END and not _has_ended(process):
                logger.warning("Ending worker %s: the scheduler has given it up", worker)
                await end(process)
            if seconds <= 0 or monotonic() < expiry:
                self._resume()
        self._resume()

    def _resume(self) -> None:
        while self._suspended:
            with contextlib.suppress(psutil.NoSuchProcess):
                self._suspended.pop().resume()

    async def _renew(self, worker: str, process: psutil.Process) -> tuple[float, float]:
        """When the scheduler was asked, and its answer."""
        least, most = tuning.RENEWAL_PATIENCE
        patience, refusals = least, 0
        # Refusals in a row show that the scheduler has ended. A worker then closes, unless suspended.
        while not (_has_ended(process) or (self._suspended and refusals >= tuning.MAX_MISHAPS)):
            asked = monotonic()
            try:
                async with asyncio.timeout(patience):
                    return asked, await getattr(self._nanny.scheduler, RENEW)(worker=worker, pid=process.pid)
            except ValueError:  # from a new scheduler, which has no such handler
                break
            except OSError:
                answer = await probe(self._nanny.scheduler_addr)
            refusals = refusals + 1 if answer == "refused" else 0
            patience = min(2 * patience, most) if answer == "open" else least
            await asyncio.sleep(tuning.RETRY_PAUSE)
        return monotonic(), END
