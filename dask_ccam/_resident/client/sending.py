"""Send a large array from the client to the workers, a few rows at a time.

Inside a graph it would arrive all at once, and as tasks, which a worker cannot spill.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from itertools import accumulate, cycle, pairwise
from typing import Any

import dask.config
from dask.array.core import Array
from distributed import Client

from dask_ccam._resident.memory import BLOCK_COPIES
from dask_ccam._resident.room import make_room


def bytes_of(a: Any) -> int:
    """Of a NumPy or SciPy array. The `sizeof` of older Dask versions does not know SciPy's."""
    return a.nnz * (a.dtype.itemsize + 8) if hasattr(a, "nnz") else a.nbytes


def persist_from_client(client: Client, arrays: list[Array], embedded: bool) -> list[Any]:
    """Arrays of the client's are `embedded` in the graph on purpose: Dask can then make them again."""
    with dask.config.set(
        {"distributed.admin.large-graph-warning-threshold": sys.maxsize} if embedded else {}
    ):
        return client.persist(arrays)


async def send_rows(client: Client, a: Any, heights: Sequence[int]) -> Array:
    """A NumPy or CSR array as a Dask array of scattered row chunks."""
    chunks, turns = [], cycle(await client.scheduler.ncores())
    for top, bottom in pairwise([0, *accumulate(heights)]):
        rows = a[top:bottom].copy()  # a worker in this process would share a view
        there = {"workers": [next(turns)], "allow_other_workers": True}
        home = await client.submit(make_room, BLOCK_COPIES * bytes_of(rows), 0, pure=False, **there)
        (future,) = await client.scatter([rows], workers=[home], hash=False)
        chunks.append(future)
    name = f"sent-{chunks[0].key}"
    graph = {(name, i, *[0] * (a.ndim - 1)): future for i, future in enumerate(chunks)}
    return Array(graph, name, (tuple(heights), *((size,) for size in a.shape[1:])), meta=a[:0])
