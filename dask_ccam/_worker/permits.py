"""Ask the scheduler before a task has effects."""

from __future__ import annotations

import asyncio
from time import monotonic

from dask.typing import Key
from distributed import Worker

from dask_ccam._compat.worker import CANCELLED, TaskState
from dask_ccam._protocol import messages
from dask_ccam._protocol.messages import Effect

# An older answer may be from before a freeze or a partition, during which the task was given away.
FRESH = 0.25
MAX_ASKS = 4  # then it is the scheduler that is slow


class PermitClient:
    """Holds the permits of one worker's running tasks."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._loop = asyncio.get_running_loop()
        self._granted: dict[Key, float] = {}  # when it was asked for
        self.dismissed = False

    async def ask(self, ts: TaskState, effect: Effect | None = None) -> bool:
        request = getattr(self._worker.scheduler, messages.PERMIT)
        answers = 0
        while ts.state not in CANCELLED and not self.dismissed:
            asked, run_id = monotonic(), ts.run_id
            try:
                granted = await request(
                    worker=self._worker.contact_address, key=ts.key, run_id=run_id, effect=effect
                )
            except Exception:  # the scheduler is out of reach, or the plugin is leaving
                if self._worker.status.name not in ("running", "paused", "closing_gracefully"):
                    return False
                await asyncio.sleep(0.1)
                continue
            answers += 1
            if not granted or ts.run_id != run_id:
                return False
            if monotonic() - asked < FRESH or answers >= MAX_ASKS:
                self._granted[ts.key] = asked
                break
        return ts.state not in CANCELLED

    def ask_from_thread(self, ts: TaskState, effect: Effect) -> bool:
        if monotonic() - self._granted.get(ts.key, 0.0) < FRESH:
            return True
        return asyncio.run_coroutine_threadsafe(self.ask(ts, effect), self._loop).result()

    def release(self, key: Key) -> None:
        self._granted.pop(key, None)

    def age(self) -> float | None:
        """The seconds since the scheduler last granted a permit that is still held, if one is."""
        return monotonic() - max(self._granted.values()) if self._granted else None
