"""Ask the scheduler before a task starts, has an effect, or replaces another's result."""

from __future__ import annotations

import asyncio
from typing import Any

from distributed import Worker

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._compat.worker import CANCELLED, TaskState
from dask_ccam._protocol import messages


class PermitClient:
    """One worker's questions to the scheduler."""

    def __init__(self, worker: Worker, address: str) -> None:
        """`address` is the one by which the scheduler knows the worker."""
        self._worker, self._address = worker, address
        self._loop = asyncio.get_running_loop()
        self.dismissed = False

    async def ask(self, op: str, **fields: Any) -> bool | None:
        """None if nobody is left to answer."""
        while not self.dismissed:
            try:
                return await getattr(self._worker.scheduler, op)(worker=self._address, **fields)
            except Exception:  # the scheduler is out of reach, or the plugin is leaving
                if self._worker.status.name not in ("running", "paused", "closing_gracefully"):
                    return False
                await asyncio.sleep(tuning.RETRY_PAUSE)
        return None

    def ask_from_thread(self, op: str, **fields: Any) -> bool | None:
        return asyncio.run_coroutine_threadsafe(self.ask(op, **fields), self._loop).result()

    async def may_start(self, ts: TaskState) -> bool:
        while ts.state not in CANCELLED:
            run_id = ts.run_id
            if (granted := await self.ask(messages.PERMIT, key=ts.key, run_id=run_id)) is None:
                break
            if granted or ts.run_id == run_id:  # otherwise it was sent here again meanwhile
                return granted and ts.state not in CANCELLED
        return ts.state not in CANCELLED

    async def keep_error_back(self, ts: TaskState, seconds: float) -> None:
        """For as long as the scheduler has another worker try the task."""
        while ts.state not in CANCELLED:
            if not await self.ask(messages.FAILED, key=ts.key, run_id=ts.run_id, seconds=seconds):
                return
            await asyncio.sleep(tuning.TICK)


class EffectPermit:
    """One attempt's leave to have effects."""

    def __init__(self, client: PermitClient, ts: TaskState, lasts: bool) -> None:
        self._client, self._key, self._run_id, self._lasts = client, ts.key, ts.run_id, lasts
        self._good_until = 0.0 if lasts else monotonic() + tuning.PERMIT_LIFE

    def __call__(self, effect: str) -> bool:
        if monotonic() < self._good_until:
            return True
        if (
            self._client.ask_from_thread(messages.EFFECT, key=self._key, run_id=self._run_id, effect=effect)
            is False
        ):
            return False
        self._good_until = float("inf") if self._lasts else monotonic() + tuning.PERMIT_LIFE
        return True
