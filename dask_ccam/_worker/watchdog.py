"""Speak for a worker whose event loop is too busy to send its pulse.

Receiving a large chunk can keep the loop occupied for a second, which from outside looks like a frozen
process. A thread with a connection of its own can tell the two apart.
"""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Callable

from distributed import Worker
from distributed.comm import Comm, connect

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic, process_time
from dask_ccam._protocol import messages

logger = logging.getLogger(__name__)


class Watchdog:
    """A thread that tells the scheduler, while pulses are overdue, that its process still runs."""

    def __init__(
        self, worker: Worker, address: str, last_pulse: Callable[[], tuple[float, float] | None]
    ) -> None:
        """`last_pulse` gives the time of the last pulse and their interval, or None if none is due."""
        self._worker, self._address = worker, address
        self._last_pulse = last_pulse
        self._wanted = threading.Event()
        self._stopped = False
        self._comm: Comm | None = None
        threading.Thread(target=self._main, name="ccam-watchdog", daemon=True).start()

    def wake(self) -> None:
        self._wanted.set()

    def stop(self) -> None:
        self._stopped = True
        self._wanted.set()

    def _main(self) -> None:
        # Tornado cannot use the loop that Windows would choose.
        with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
            runner.run(self._run())

    async def _run(self) -> None:
        try:
            # This thread's loop has no other work, so it may block.
            while not self._stopped and self._wanted.wait():
                self._wanted.clear()
                await self._watch()
        finally:
            self._disconnect()

    async def _watch(self) -> None:
        then, cpu_then = monotonic(), process_time()
        while not self._stopped and (pulse := self._last_pulse()):
            await self._connect()  # ahead of need: a busy process is slow to shake hands
            await asyncio.sleep(pulse[1])
            now, cpu = monotonic(), process_time()
            last, interval = self._last_pulse() or (now, 0.0)
            if tuning.LATE_PULSES * interval < now - last < tuning.MAX_EXCUSE:
                await self._vouch(wall=now - then, cpu=cpu - cpu_then)
            then, cpu_then = now, cpu

    async def _connect(self) -> None:
        if self._stopped or (self._comm and not self._comm.closed()):
            return
        self._disconnect()
        try:
            self._comm = await connect(self._worker.scheduler.address, **self._worker.connection_args)
        except OSError:
            logger.debug("The watchdog cannot reach the scheduler", exc_info=True)

    async def _vouch(self, wall: float, cpu: float) -> None:
        await self._connect()  # a connection that was dropped while idle has only now been noticed
        sign = {"worker": self._address, "wall": wall, "cpu": cpu}
        try:
            if self._comm:
                await self._comm.write({"op": messages.ALIVE, "reply": False, **sign})
        except OSError:
            logger.debug("The watchdog has lost the scheduler", exc_info=True)
            self._disconnect()

    def _disconnect(self) -> None:
        if self._comm:
            self._comm.abort()
            self._comm = None
