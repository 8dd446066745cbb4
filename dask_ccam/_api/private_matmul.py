"""`dask_ccam.private_matmul`."""

from __future__ import annotations

import asyncio
from numbers import Integral
from typing import Any

import numpy as np
from distributed import Client

from dask_ccam._api.clients import require_client
from dask_ccam._api.options import lost_blocks, read_redundancy
from dask_ccam._codes.fixed_point import FixedPoint
from dask_ccam._private.client import Exchange
from dask_ccam._private.operands import RealProduct, local_array
from dask_ccam._private.plan import Parties, PrivatePlan
from dask_ccam._private.shares import Dealer
from dask_ccam._protocol.marks import Redundancy


def private_matmul(
    a: Any, b: Any, *, colluding: int = 1, redundancy: Redundancy | None = None, client: Client | None = None
) -> np.ndarray:
    """Multiply two matrices on workers that may not see them.

    It waits for the result, and is awaited on an asynchronous client. It needs
    ``2 * colluding + 1 + redundancy`` workers, or as many hosts if the cluster has several, and the
    client must be able to connect to them.

    Parameters
    ----------
    a, b
        Finite matrices or vectors: NumPy arrays, or Dask arrays, which are computed on the client.
    colluding
        How many workers may pool what they are sent, and still learn nothing of the values.
    redundancy
        How many workers may be slow, frozen or dead. ``"auto"`` is 1 if the cluster has room for it.
        ``None`` reads ``ccam.redundancy``.
    client
        The cluster's client; by default the current one.

    Returns
    -------
    numpy.ndarray
        ``a @ b``. Integers are exact. Floats are within 1e-13 (float64) or 1e-5 (float32) of the product
        of the row's and the column's norms.

    Raises
    ------
    DataLost
        If more workers fail than ``redundancy`` covers.
    ArithmeticError
        If a spare answer contradicts the others.

    Examples
    --------
    >>> private_matmul(np.eye(2, dtype=int), [3, 4], colluding=1, redundancy=1)  # doctest: +SKIP
    array([3, 4])
    """
    if isinstance(colluding, bool) or not isinstance(colluding, Integral) or colluding < 1:
        raise ValueError(f"colluding must be an integer of at least 1, not {colluding!r}")
    redundancy = read_redundancy(redundancy)
    client = require_client(client, "private_matmul")
    return client.sync(_private_matmul, client, a, b, int(colluding), redundancy, lost_blocks())


async def _private_matmul(
    client: Client, a: Any, b: Any, colluding: int, redundancy: Redundancy, withheld: tuple[int, ...]
) -> np.ndarray:
    await client
    parties = Parties.among((await client.scheduler.identity(n_workers=-1))["workers"])
    spares = parties.spares(colluding, redundancy)
    product = await asyncio.to_thread(lambda: RealProduct(local_array(a, "a"), local_array(b, "b")))
    if 0 in product.shape:
        return product.result(np.zeros(product.shape[::2], product.dtype))
    plan = PrivatePlan.fastest(product.shape, parties, colluding, spares)
    operands = await asyncio.to_thread(FixedPoint.of, product.left, product.right, product.dtype)
    return product.result(await Exchange(client, Dealer(operands, plan), parties, withheld).run())
