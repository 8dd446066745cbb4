"""`dask_ccam.encode`."""

from __future__ import annotations

from typing import Any

import dask.config
from dask.utils import parse_bytes
from distributed import Client

from dask_ccam._api.clients import require_client
from dask_ccam._api.cluster import (
    count_workers,
    fetch_memory,
    persist_plainly,
    prepare_cluster,
)
from dask_ccam._api.matmul import matmul
from dask_ccam._api.options import read_code, read_flag, read_patience, read_redundancy
from dask_ccam._protocol.marks import Redundancy
from dask_ccam._resident.client.array import CodedArray
from dask_ccam._resident.client.lease import Lease
from dask_ccam._resident.client.matrix import CodedMatrix, UncodedMatrix, in_row_chunks, scheme_for
from dask_ccam._resident.client.operands import dense_or_sparse, require_codable


def encode(
    a: Any, *, code: str | None = None, redundancy: Redundancy | None = None, client: Client | None = None
) -> CodedArray:
    """Spread a matrix over the workers in coded blocks, to be multiplied many times.

    It returns once the blocks are in place, and is awaited on an asynchronous client. The original may
    then be released, even if it was scattered. Row chunks that :func:`persist` holds are not stored again.
    While ``ccam.enabled`` is false it only persists the matrix.

    Parameters
    ----------
    a
        A 2-D NumPy or SciPy sparse array, or a Dask array with any chunks of those. It may not be masked.
    code
        The erasure code. ``None`` reads ``ccam.code``. Integers and bools use an exact code of their own,
        and a sparse matrix is replicated.
    redundancy
        How many workers may be slow, frozen or lost at once. ``"auto"`` is 2 from six workers on, 1 from
        two on, and otherwise 0. ``None`` reads ``ccam.redundancy``.
    client
        The cluster's client; by default the current one.

    Returns
    -------
    CodedArray

    Raises
    ------
    MemoryError
        If the work on one stripe does not fit within the workers' memory limits. The original is untouched.

    Examples
    --------
    >>> A = encode(da.ones((1000, 10)), redundancy=1)  # doctest: +SKIP
    >>> (A @ np.ones(10)).compute()[:3]  # doctest: +SKIP
    array([10., 10., 10.])
    """
    code, redundancy = read_code(code), read_redundancy(redundancy)
    a = dense_or_sparse(a, "the array to encode")
    if a.ndim != 2 or 0 in a.shape:
        hint = " Make a vector a column with x[:, None]." * (a.ndim == 1)
        raise ValueError(f"encode takes a 2-D matrix with at least one entry, not the shape {a.shape}.{hint}")
    require_codable(a.dtype)
    client = require_client(client, "encode")
    if not read_flag("enabled"):
        return client.sync(_persist, client, a)
    chunk_bytes = parse_bytes(dask.config.get("array.chunk-size"))
    return client.sync(_encode, client, a, code, redundancy, chunk_bytes, read_patience())


async def _encode(
    client: Client, a: Any, code: str, redundancy: Redundancy, chunk_bytes: int, patience: float
) -> CodedArray:
    workers, redundancy = await prepare_cluster(client, redundancy, most=2)
    memory = await fetch_memory(client)
    scheme = scheme_for(client, a, code, redundancy, workers, chunk_bytes, memory)
    matrix = CodedMatrix(Lease(client, "coded", patience), scheme, require_codable(a.dtype))
    await matrix.place(a, memory)
    return CodedArray(matrix)


async def _persist(client: Client, a: Any) -> CodedArray:
    height = -(-a.shape[0] // await count_workers(client))
    (array,) = await persist_plainly(client, [in_row_chunks(a, height)])
    return CodedArray(UncodedMatrix(client, array, matmul))
