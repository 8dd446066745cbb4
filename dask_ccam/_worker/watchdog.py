"""Speak for a worker whose event loop is too busy to send its pulse.

Receiving a large chunk can keep the loop occupied for a second, which from outside looks like a frozen
process. A thread with a connection of its own can tell the two apart.
"""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Callable
from time import monotonic, process_time

from distributed import Worker
from distributed.comm import Comm, connect

from dask_ccam._protocol import messages

logger = logging.getLogger(__name__)

OVERDUE = 1.5  # pulse intervals
MAX_EXCUSE = 5.0  # seconds; a loop that is stuck for longer is as bad as a frozen one


class Watchdog:
    def __init__(self, worker: Worker, last_pulse: Callable[[], tuple[float, float] | None]) -> None:
        """`last_pulse` gives the time of the last pulse and their interval, or None if none is due."""
        self._worker = worker
        self._last_pulse = last_pulse
        self._wanted = threading.Event()
        self._stopped = False
        threading.Thread(target=lambda: asyncio.run(self._run()), name="ccam-watchdog", daemon=True).start()

    def wake(self) -> None:
        self._wanted.set()

    def stop(self) -> None:
        self._stopped = True
        self._wanted.set()

    async def _run(self) -> None:
        comm: Comm | None = None
        try:
            # This thread's loop has no other work, so it may block.
            while self._wanted.wait() and not self._stopped:
                self._wanted.clear()
                comm = comm or await connect(self._worker.scheduler.address, **self._worker.connection_args)
                await self._watch(comm)
        except OSError:
            logger.debug("The watchdog has lost the scheduler", exc_info=True)
        finally:
            if comm:
                comm.abort()

    async def _watch(self, comm: Comm) -> None:
        then, cpu_then = monotonic(), process_time()
        while not self._stopped and (pulse := self._last_pulse()):
            await asyncio.sleep(pulse[1])
            now, cpu = monotonic(), process_time()
            last, interval = self._last_pulse() or (now, 0.0)
            if OVERDUE * interval < now - last < MAX_EXCUSE:
                sign = {"worker": self._worker.contact_address, "wall": now - then, "cpu": cpu - cpu_then}
                await comm.write({"op": messages.ALIVE, "reply": False, **sign})
            then, cpu_then = now, cpu
