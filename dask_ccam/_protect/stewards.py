"""The scheduler's end of the stewards: putting one on each worker."""

from __future__ import annotations

import asyncio
import contextlib
from dataclasses import dataclass

from dask_ccam._protect.worker import NAME, Steward
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.part import Part


@dataclass(eq=False)
class Stewards(Part, Extension):
    """A worker that cannot take one goes on as in plain Dask."""

    def __post_init__(self) -> None:
        self._hiring: dict[str, asyncio.Future[bool]] = {}
        self._dismissals: asyncio.Future[list[None]] | None = None
        self._complaint = ""

    def add(self, address: str) -> None:
        if address not in self._hiring:
            self._hiring[address] = asyncio.ensure_future(self._hire(address))

    def serves(self, address: str) -> bool:
        hiring = self._hiring.get(address)
        return hiring is not None and hiring.done() and hiring.result()

    async def will_serve(self, address: str) -> bool:
        if address in self.scheduler.workers:
            self.add(address)
            await asyncio.wait([self._hiring[address]])
        return self.serves(address)

    async def _hire(self, address: str) -> bool:
        try:
            await self.adapter.add_plugin(address, Steward(address))
        except Exception as error:
            # The agent's own failure tells of any other cause.
            if "ccam.notice" in str(error) and self._complaint != str(error):
                self._complaint = str(error)
                self.adapter.warn(f"Worker {address} will take no notice: {error}")
            return False
        return True

    def worker_removed(self, address: str) -> None:
        if hiring := self._hiring.pop(address, None):
            hiring.cancel()

    def close(self) -> None:
        self._dismissals = asyncio.gather(*map(self._dismiss, filter(self.serves, self._hiring)))
        for address in list(self._hiring):
            self.worker_removed(address)

    async def _dismiss(self, address: str) -> None:
        with contextlib.suppress(OSError, RuntimeError):  # the scheduler may be closing
            await self.adapter.ask(address, "plugin-remove", name=NAME)
