"""What the functions that keep data on the workers ask of their cluster."""

from __future__ import annotations

from collections.abc import Awaitable
from typing import cast

from dask.utils import parse_timedelta
from distributed import Client, get_client

from dask_ccam._api.install import install
from dask_ccam._config import setting
from dask_ccam._protocol.marks import Redundancy


def require_client(client: Client | None, caller: str) -> Client:
    try:
        return client or get_client()
    except ValueError:
        raise ValueError(
            f"{caller} keeps data on the workers of a cluster, so it needs a distributed.Client"
        ) from None


def read_patience() -> float:
    value = setting("repair-delay")
    try:
        seconds = parse_timedelta(value)
    except (AttributeError, IndexError, KeyError, TypeError, ValueError):
        seconds = None
    if seconds is None or not seconds >= 0:
        raise ValueError(f'ccam.repair-delay must be a duration such as "10s", not {value!r}')
    return float(seconds)


async def prepare_cluster(client: Client, redundancy: Redundancy, most: int) -> tuple[int, int]:
    """Install the plugin. Return the number of workers and the redundancy, which "auto" keeps to `most`."""
    await cast(Awaitable[None], install(client))
    workers = len(await client.scheduler.ncores())
    if redundancy == "auto":
        redundancy = 0 if workers < 2 else min(most, 1 if workers < 6 else 2)
    if workers <= redundancy:
        raise ValueError(
            f"redundancy={redundancy} needs at least {redundancy + 1} workers; the cluster has {workers}. "
            "client.wait_for_workers() waits for more."
        )
    return workers, redundancy
