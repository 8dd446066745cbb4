"""What the functions that keep data on the workers ask of their cluster."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import cast

from dask.array.core import Array
from distributed import Client, futures_of

from dask_ccam._api.install import install
from dask_ccam._protocol.marks import Redundancy
from dask_ccam._resident.memory import WorkerMemory
from dask_ccam._resident.scheme import auto_redundancy


async def prepare_cluster(client: Client, redundancy: Redundancy, most: int) -> tuple[list[str], int]:
    """Install the plugin. Return the workers' addresses and the redundancy, which "auto" keeps to `most`."""
    await cast(Awaitable[None], install(client))
    workers = list(await client.scheduler.ncores())
    if redundancy == "auto":
        redundancy = min(most, auto_redundancy(workers))
    if len(workers) <= redundancy:
        raise ValueError(
            f"redundancy={redundancy} needs at least {redundancy + 1} workers; "
            f"the cluster has {len(workers)}. client.wait_for_workers() waits for more."
        )
    return workers, redundancy


async def fetch_memory(client: Client) -> list[WorkerMemory]:
    """Of the workers that have a limit."""
    workers = (await client.scheduler.identity(n_workers=-1))["workers"].values()
    return [
        WorkerMemory.of(w["memory_limit"], w["metrics"], w["nthreads"]) for w in workers if w["memory_limit"]
    ]


async def count_workers(client: Client) -> int:
    """At least 1, for work that Dask will hold until there is a worker."""
    await client
    return max(1, len(await client.scheduler.ncores()))


async def persist_plainly(client: Client, arrays: list[Array]) -> list[Array]:
    """Persist without the plugin, wait, and raise what a chunk raised."""
    persisted = client.persist(arrays)
    futures = futures_of(persisted)
    for future in futures:
        if error := await future.exception():
            for each in futures:
                each.release()  # the client keeps the error, whose traceback would keep them
            raise error
    return persisted
