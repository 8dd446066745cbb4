"""Find out where the running tasks are that a job waits for."""

from __future__ import annotations

import asyncio
import contextlib
from collections import defaultdict
from dataclasses import dataclass
from itertools import islice

from dask.typing import Key

from dask_ccam import _tuning as tuning
from dask_ccam._protocol import messages
from dask_ccam._scheduler.part import Part
from dask_ccam._scheduler.rescue.waits import MAX_ROWS, Waits


@dataclass(eq=False)
class Stacks(Part):
    """Asks each worker that answers, about once a second."""

    waits: Waits

    def __post_init__(self) -> None:
        self._asking: dict[str, asyncio.Future[None]] = {}

    def review(self) -> None:
        wanted: defaultdict[str, list[Key]] = defaultdict(list)
        for ts, wait in islice(self.waits.current.items(), MAX_ROWS):
            if ts.key in self.agents.running(ts):
                wanted[wait.worker.address].append(ts.key)
        for worker in wanted.keys() - self._asking.keys():
            if self.profiles.answers(worker):
                self._asking[worker] = asyncio.ensure_future(self._ask(worker, wanted[worker]))

    async def _ask(self, worker: str, keys: list[Key]) -> None:
        try:
            with contextlib.suppress(Exception):  # the worker, or its agent, has left
                for key, stack in await self.adapter.ask(worker, messages.STACKS, keys=keys):
                    if (ts := self.scheduler.tasks.get(key)) and (wait := self.waits.current.get(ts)):
                        wait.stack = stack
            await asyncio.sleep(tuning.RECONSIDER)
        finally:
            del self._asking[worker]
