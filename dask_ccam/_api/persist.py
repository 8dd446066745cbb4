"""`dask_ccam.persist`."""

from __future__ import annotations

from typing import Any

from distributed import Client

from dask_ccam._api.clients import require_client
from dask_ccam._api.cluster import fetch_memory, prepare_cluster
from dask_ccam._api.options import read_flag, read_patience, read_redundancy
from dask_ccam._protocol.marks import Redundancy
from dask_ccam._resident.client.persisting import add_parity, futures_in, require_finished, start


def persist(x: Any, *, redundancy: Redundancy | None = None, client: Client | None = None) -> Any:
    """Persist a collection, and keep parity beside its chunks.

    A chunk that is lost, or stranded on a straggler, is then rebuilt bit for bit under its own key, even
    if it was scattered. The call returns once the parity is in place, and is awaited on an asynchronous
    client. The parity lives as long as the chunks do. While ``ccam.enabled`` is false there is none.

    Parameters
    ----------
    x
        A Dask array, dataframe, bag, delayed value or xarray object; a future; or a list, tuple or dict
        of those.
    redundancy
        How many hosts may fail at once; or how many workers, on a cluster of no more hosts than that.
        ``"auto"`` is 2 from six on, 1 from two on, and otherwise 0. ``None`` reads ``ccam.redundancy``.
    client
        The cluster's client; by default the current one.

    Returns
    -------
    An ordinary persisted collection of the same kind. Futures are returned as they are.

    Raises
    ------
    MemoryError
        If the work on one chunk does not fit within the workers' memory limits. The chunks are untouched.

    Examples
    --------
    >>> x = persist(da.ones((1000, 10, 10), chunks=100), redundancy=1)  # doctest: +SKIP
    >>> x.sum().compute()  # doctest: +SKIP
    100000.0
    """
    redundancy, patience = read_redundancy(redundancy), read_patience()
    enabled, rescue = read_flag("enabled"), read_flag("rescue")
    futures = futures_in(x)
    client = require_client(client, "persist")
    if any(future.client is not client for future in futures):
        raise ValueError("persist was given futures of another client; pass that one as client=")
    if not enabled:
        return client.sync(_persist_plainly, client, x)
    return client.sync(_persist, client, x, redundancy, patience, rescue)


async def _persist_plainly(client: Client, x: Any) -> Any:
    await client
    persisted = start(client, x)
    await require_finished(futures_in(persisted))
    return persisted


async def _persist(client: Client, x: Any, redundancy: Redundancy, patience: float, rescue: bool) -> Any:
    *_, redundancy = await prepare_cluster(client, redundancy, most=2)
    memory = await fetch_memory(client)  # before its tasks add to it
    persisted = start(client, x)
    await add_parity(client, persisted, redundancy, patience, rescue, memory)
    return persisted
