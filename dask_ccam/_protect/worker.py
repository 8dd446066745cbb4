"""The steward on each worker: it takes notice, and answers for the shards that the worker keeps."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
from types import MethodType

from dask.typing import Key
from distributed import Status, Worker, WorkerPlugin

from dask_ccam import _tuning as tuning
from dask_ccam._compat.spilling import is_over_its_limit
from dask_ccam._compat.worker import unstarted
from dask_ccam._protect import signals
from dask_ccam._protect.shards import worker as shards

NAME = "ccam-steward"
UNSTARTED = "ccam_unstarted"  # to a worker: the tasks that it will never start
CLOSING = "ccam_closing"  # to the scheduler: the worker's port closes, but its tasks may run on


class Steward(WorkerPlugin):
    """All that protection needs of a worker beyond the core's agent."""

    name = NAME

    def __init__(self, address: str) -> None:
        """`address` is the one by which the scheduler knows the worker."""
        self._address = address

    def setup(self, worker: Worker) -> None:
        self._worker = worker
        signals.listen(self)
        worker.handlers[UNSTARTED] = self._unstarted
        # These stay for good, as a shuffle's run may outlive the plugin.
        worker.handlers[shards.SHARDS] = MethodType(shards.serve, worker)
        worker.handlers[shards.TAKE_OVER] = MethodType(shards.take_over, worker)

    async def teardown(self, worker: Worker) -> None:
        signals.stop_listening(self)
        worker.handlers.pop(UNSTARTED, None)
        if worker.status == Status.closing and worker.active_keys:
            with contextlib.suppress(Exception):  # the scheduler may have gone first
                async with asyncio.timeout(tuning.HICCUP):
                    await getattr(worker.scheduler, CLOSING)(worker=self._address)

    def _unstarted(self) -> list[Key]:
        return unstarted(self._worker) if self._worker.status == Status.closing_gracefully else []

    async def take_notice(self, seconds: float) -> None:
        if not is_over_its_limit(self._worker):  # then the signal is its nanny's
            await signals.drain(self._worker.scheduler, self._address, seconds)

    def end_at_once(self) -> None:
        os._exit(128 + signal.SIGTERM)
