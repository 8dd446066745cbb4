"""`dask_ccam.encode`."""

from __future__ import annotations

from typing import Any

import dask.array as da
import dask.config
import numpy as np
from dask.array.core import Array
from dask.utils import parse_bytes
from distributed import Client

from dask_ccam._api.cluster import prepare_cluster, read_patience, require_client
from dask_ccam._api.options import read_code, read_redundancy
from dask_ccam._codes.storage_code import widest_k
from dask_ccam._protocol.marks import Redundancy
from dask_ccam._resident.client.array import CodedArray
from dask_ccam._resident.client.lease import Lease
from dask_ccam._resident.client.operands import dense, require_codable
from dask_ccam._resident.client.product import Scheme
from dask_ccam._resident.spec import CodedSpec, Grid


def encode(
    a: Any, *, code: str | None = None, redundancy: Redundancy | None = None, client: Client | None = None
) -> CodedArray:
    """Spread a matrix over the workers in coded blocks, to be multiplied many times.

    It returns once the blocks are in place, and is awaited on an asynchronous client. The original may
    then be released, even if it was scattered.

    Parameters
    ----------
    a
        A dense 2-D Dask or NumPy array, with any chunks.
    code
        The erasure code. ``None`` reads ``ccam.code``. Integers and bools use an exact code of their own.
    redundancy
        How many workers may be slow, frozen or lost at once. ``"auto"`` is 2 from six workers on, 1 from
        two on, and otherwise 0. ``None`` reads ``ccam.redundancy``.
    client
        The cluster's client; by default the current one.

    Returns
    -------
    CodedArray

    Examples
    --------
    >>> A = encode(da.ones((1000, 10)), redundancy=1)  # doctest: +SKIP
    >>> (A @ np.ones(10)).compute()[:3]  # doctest: +SKIP
    array([10., 10., 10.])
    """
    code, redundancy = read_code(code), read_redundancy(redundancy)
    a = dense(a.to_dask() if isinstance(a, CodedArray) else a, "the array to encode")
    if a.ndim != 2 or a.size == 0:
        raise ValueError(f"encode takes a matrix with at least one entry, not the shape {a.shape}")
    require_codable(a.dtype)
    client = require_client(client, "encode")
    stripe_bytes = parse_bytes(dask.config.get("array.chunk-size"))
    return client.sync(_encode, client, a, code, redundancy, stripe_bytes, read_patience())


async def _encode(
    client: Client,
    a: np.ndarray | Array,
    code: str,
    redundancy: Redundancy,
    stripe_bytes: int,
    patience: float,
) -> CodedArray:
    workers, redundancy = await prepare_cluster(client, redundancy, most=2)
    width = min(workers, widest_k(code, redundancy) + redundancy)
    scheme = Scheme(a.shape, code, redundancy, width - redundancy, -(-workers // width), stripe_bytes)
    view = scheme.view(False, require_codable(a.dtype))
    if isinstance(a, np.ndarray):
        a = da.from_array(a, chunks=(view.stripe_height, -1), name=False)
    lease = Lease(client, "coded", patience)
    sources = [client.persist(a)]
    spec = CodedSpec(code, redundancy, width, view, Grid(sources[0].__dask_keys__(), sources[0].chunks))
    await lease.place(spec, sources, "Encoding")
    return CodedArray(lease, scheme, view.dtype)
