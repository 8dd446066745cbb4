"""A client's claim on resident data."""

from __future__ import annotations

from concurrent.futures import CancelledError
from contextlib import suppress
from typing import Any

from distributed import Client, futures_of

from dask_ccam._clock import new_id
from dask_ccam._resident.client.placing import place
from dask_ccam._resident.spec import VERBS, CodedSpec, DataLost, DatasetStatus, ReplicatedSpec
from dask_ccam._resident.steps.source import StepSource


class Lease(StepSource):
    """The scheduler keeps the data while a handle or a lazy array refers to this object.

    The claim is a future. Its release so reaches the scheduler after every graph sent before it, and
    Dask ends it if the client dies.
    """

    def __init__(self, client: Client, kind: str, patience: float = 0.0) -> None:
        super().__init__(client, f"{kind}-{new_id()[:16]}")
        self.last_status: DatasetStatus | None = None
        self._patience = patience
        self._claim = client.submit(int, key=self.name)

    def __str__(self) -> str:
        return self.name

    def __dask_tokenize__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (self.name,)  # the copy in the scheduler's graph claims nothing

    async def place(self, spec: CodedSpec | ReplicatedSpec, sources: list[Any], verb: str) -> None:
        """Wait until the data is in place. `sources` hold its inputs, and are dropped as soon as possible."""

        restarts = self.client.generation

        async def check_sources(attached: bool) -> None:
            if self._claim.cancelled() and self.client.generation == restarts:
                raise CancelledError(f"{VERBS[spec.kind]} was cancelled before {self.name} was in place")
            if attached:
                sources.clear()
            elif cancelled := [future.key for future in futures_of(sources) if future.cancelled()]:
                raise DataLost(f"the input {cancelled[0]} was cancelled or lost")

        try:
            await place(self.client, self.name, spec, self._patience, verb, check_sources, self.client.id)
            await self.fetch_status()
        except BaseException:
            self._claim.release()
            with suppress(OSError, ValueError):  # the scheduler or the plugin has gone
                await self.client.scheduler.ccam_resident_drop(name=self.name)
            raise
        finally:
            sources.clear()

    async def fetch_status(self) -> DatasetStatus | None:
        self.last_status = await self.client.scheduler.ccam_resident_status(name=self.name)
        return self.last_status

    def status(self) -> DatasetStatus | None:
        """None if the data is gone. An asynchronous client cannot wait, so it gets the last one known."""
        if self.client.status != "running":
            return None
        if self.client.asynchronous:
            return self.last_status
        try:
            return self.client.sync(self.fetch_status)
        except ValueError:  # the scheduler has no such handler since uninstall()
            return None
