"""A client's claim on resident data, and the conversation that puts the data in place."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, cast

from distributed import Client, futures_of
from distributed.core import clean_exception

from dask_ccam._clock import new_id
from dask_ccam._resident.client.progress import Progress
from dask_ccam._resident.spec import CodedSpec, DataLost, ReplicatedSpec

if TYPE_CHECKING:
    from dask_ccam._resident.scheduler.condition import DatasetStatus

_LONGEST_POLL = 0.1


class Lease:
    """The scheduler keeps the data while a handle or a lazy array refers to this object.

    The claim is a future. Its release so reaches the scheduler after every graph sent before it, and
    Dask ends it if the client dies.
    """

    def __init__(
        self, client: Client, kind: str, patience: float = 0.0, may_rescue: Callable[[], bool] = lambda: True
    ) -> None:
        self.client = client
        self.may_rescue = may_rescue  # asked as each lazy array is built
        self.name = f"{kind}-{new_id()[:16]}"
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
        scheduler = self.client.scheduler
        try:
            await scheduler.ccam_resident_create(
                name=self.name, spec=pickle.dumps(spec), client=self.client.id, patience=self._patience
            )
            with Progress(verb) as progress:
                await self._wait(sources, progress)
        except BaseException:
            self._claim.release()
            with suppress(OSError, ValueError):  # the scheduler or the plugin has gone
                await scheduler.ccam_resident_drop(name=self.name)
            raise
        finally:
            sources.clear()

    async def _wait(self, sources: list[Any], progress: Progress) -> None:
        pause = 0.005
        while True:
            status = await self.fetch_status()
            if status is None:
                raise DataLost(f"the cluster was restarted before {self.name} was in place")
            if status["error"]:
                _, error, traceback = clean_exception(**status["error"])
                raise cast(BaseException, error).with_traceback(traceback)
            if status["loss"]:
                raise DataLost(status["loss"])
            progress.show(status["placed"], status["total"])
            if status["attached"]:
                sources.clear()
                if status["placed"] == status["total"]:
                    return
            elif cancelled := [future.key for future in futures_of(sources) if future.cancelled()]:
                raise DataLost(f"the input {cancelled[0]} was cancelled or lost")
            await asyncio.sleep(pause := min(_LONGEST_POLL, 1.5 * pause))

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
