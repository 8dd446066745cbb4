"""The rows that multiply Zarr stores three times the size of the cluster's memory.

They need 3 GB in the temporary directory.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import dask.array as da
import numpy as np
from distributed import Client

import dask_ccam
from benchmarks.harness.local import Cost, local_cluster, measure
from benchmarks.speed.table import Line

WORKERS = 2
MEMORY_LIMIT = 500_000_000  # of each worker, some 200 MB of which are Python and its libraries
SIDE, CHUNK = 2000, 1000
SHORT, LONG = 10_000, 100_000
PROBE = np.linspace(1, 2, SIDE)


class Stores:
    """A pair of operands on disk, and their product with `PROBE` for each length of the inner axis."""

    def __init__(self) -> None:
        import zarr

        self._directory = tempfile.TemporaryDirectory(prefix="ccam-zarr-")
        self.path = Path(self._directory.name)
        create = partial(zarr.create_array, chunks=(CHUNK, CHUNK), dtype="float64", compressors=None)
        a, b = create(self.path / "a", shape=(SIDE, LONG)), create(self.path / "b", shape=(LONG, SIDE))
        rng, total, self.expected = np.random.default_rng(0), 0, {}
        for start in range(0, LONG, CHUNK):
            a[:, start : start + CHUNK] = left = rng.random((SIDE, CHUNK))
            b[start : start + CHUNK] = right = rng.random((CHUNK, SIDE))
            self.expected[start + CHUNK] = total = total + left @ (right @ PROBE)

    def multiply(self, client: Client, inner: int, redundancy: int) -> Cost:
        a, b = (da.from_zarr(str(self.path / name)) for name in "ab")
        target = tempfile.mkdtemp(dir=self.path)
        product = dask_ccam.matmul(a[:, :inner], b[:inner], redundancy=redundancy)
        cost = measure(client, partial(product.to_zarr, f"{target}/c"))
        result = da.from_zarr(f"{target}/c").compute(scheduler="sync")
        np.testing.assert_allclose(result @ PROBE, self.expected[inner])
        return cost


_stores = cache(Stores)


def _lines(work: str, redundancy: int) -> Iterator[Line]:
    stores = _stores()
    with local_cluster(WORKERS, memory_limit=MEMORY_LIMIT) as client:
        short, long = (stores.multiply(client, inner, redundancy) for inner in (SHORT, LONG))
    shorter = "a tenth of the axis"
    yield Line(f"Zarr to Zarr, 3.2 GB on 1 GB, {work}", long.seconds, shorter, short.seconds, None)
    yield Line("  peak resident memory", long.resident_mb, shorter, short.resident_mb, None, "MB")
    # Spilling caps resident memory whatever the plan, so the target is on what is held.
    yield Line("  peak of chunks held", long.held_mb, shorter, short.held_mb, 2, "MB")


def without_parity(repeats: int) -> Iterator[Line]:
    return _lines("no parity", 0)


def with_parity(repeats: int) -> Iterator[Line]:
    return _lines("one parity", 1)
