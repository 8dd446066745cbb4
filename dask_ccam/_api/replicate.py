"""`dask_ccam.replicate`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from dask.array.core import Array
from dask.core import flatten
from distributed import Client

from dask_ccam._api.clients import require_client
from dask_ccam._api.cluster import (
    count_workers,
    fetch_memory,
    persist_plainly,
    prepare_cluster,
)
from dask_ccam._api.options import read_flag, read_redundancy
from dask_ccam._protocol.marks import Redundancy
from dask_ccam._resident.client.lease import Lease
from dask_ccam._resident.client.operands import dense
from dask_ccam._resident.client.partitions import Partitions, partition_heights, partitioned
from dask_ccam._resident.client.sending import persist_from_client, send_rows
from dask_ccam._resident.memory import BLOCK_COPIES, fits_in_graph, require_capacity, step_bytes
from dask_ccam._resident.spec import ReplicatedSpec


def replicate(*arrays: Any, redundancy: Redundancy | None = None, client: Client | None = None) -> Partitions:
    """Keep ``redundancy + 1`` copies of the arrays' row partitions on the workers, for :func:`map_reduce`.

    It returns once they are in place, and is awaited on an asynchronous client. The originals may then be
    released. The copies are freed once the result and the lazy arrays made from it are dropped. While
    ``ccam.enabled`` is false it only persists the arrays.

    Parameters
    ----------
    *arrays
        Dense Dask or NumPy arrays with the same number of rows. The partitions are the row chunks of the
        first Dask array, unless there is none or those are too few to give every worker one.
    redundancy
        How many workers may be slow, frozen or lost at once. ``"auto"`` is 1, or 0 on a single worker.
        ``None`` reads ``ccam.redundancy``.
    client
        The cluster's client; by default the current one.

    Returns
    -------
    Partitions
        A handle whose length is the number of partitions.

    Raises
    ------
    MemoryError
        If the work on one partition does not fit in the workers' memory. The originals are untouched.
    """
    redundancy = read_redundancy(redundancy)
    checked = [dense(a, "an array to replicate") for a in arrays]
    if not checked or any(a.ndim == 0 or a.shape[0] == 0 for a in checked):
        raise ValueError("replicate takes one or more arrays that have rows")
    if len({a.shape[0] for a in checked}) > 1:
        raise ValueError(f"the arrays must have the same number of rows, not {[a.shape[0] for a in checked]}")
    client = require_client(client, "replicate")
    if not read_flag("enabled"):
        return client.sync(_persist, client, checked)
    return client.sync(_replicate, client, checked, redundancy)


async def _replicate(client: Client, arrays: list[np.ndarray | Array], redundancy: Redundancy) -> Partitions:
    addresses, redundancy = await prepare_cluster(client, redundancy, most=1)
    workers = len(addresses)
    memory = await fetch_memory(client)
    row_bytes = sum(math.prod(a.shape[1:]) * a.dtype.itemsize for a in arrays)
    tallest = max(1, step_bytes(memory) // (BLOCK_COPIES * max(1, row_bytes)))
    heights = partition_heights(arrays, workers, redundancy + 1, tallest)
    step = f"Copying a partition of {max(heights)} rows"
    require_capacity(memory, BLOCK_COPIES * max(heights) * row_bytes, step, "Use chunks of fewer rows")
    empties = _without_rows(arrays)
    if not fits_in_graph(memory, sum(a.nbytes for a in arrays if not isinstance(a, Array))):
        arrays = [a if isinstance(a, Array) else await send_rows(client, a, heights) for a in arrays]
    lease = Lease(client, "replicated")
    embedded = not all(isinstance(a, Array) for a in arrays)
    sources = persist_from_client(client, [partitioned(a, heights) for a in arrays], embedded)
    keys = list(zip(*[flatten(source.__dask_keys__()) for source in sources]))
    spec = ReplicatedSpec(redundancy, workers, arrays[0].shape, heights, keys, row_bytes)
    del arrays  # what was sent is freed partition by partition
    await lease.place(spec, sources, "Replicating")
    return Partitions(lease, heights, empties, workers, redundancy)


async def _persist(client: Client, arrays: list[np.ndarray | Array]) -> Partitions:
    workers = await count_workers(client)
    heights = partition_heights(arrays, workers, teams=1)
    persisted = await persist_plainly(client, [partitioned(a, heights) for a in arrays])
    return Partitions(persisted, heights, _without_rows(arrays), workers, 0)


def _without_rows(arrays: list[np.ndarray | Array]) -> tuple[np.ndarray, ...]:
    return tuple(np.empty((0, *a.shape[1:]), a.dtype) for a in arrays)
