"""The rows that run `dask_ccam.matmul` and `da.matmul` on one calm cluster."""

from __future__ import annotations

import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import dask
import dask.array as da
import numpy as np
from distributed import Client, wait

import dask_ccam
from benchmarks.harness.local import Cost, local_cluster, measure, median
from benchmarks.harness.timing import seconds, side_by_side
from benchmarks.speed.table import Line

WORKERS = 4


def _run(matmul: Callable[..., da.Array], a: da.Array, b: da.Array, expected: np.ndarray) -> None:
    np.testing.assert_allclose(matmul(a, b).sum(axis=0).compute(), expected)


def _job(matmul: Callable[..., da.Array], a: da.Array, b: da.Array) -> Callable[[], None]:
    """Build the product, compute its column sums, and check them."""
    return partial(_run, matmul, a, b, (a.sum(axis=0) @ b).compute())


def _warm_up(client: Client) -> None:
    x = da.random.default_rng(0).random((800, 800), chunks=200)
    for matmul in (dask_ccam.matmul, da.matmul):
        measure(client, _job(matmul, x, x))
    time.sleep(1)


def _compare(client: Client, a: da.Array, b: da.Array, repeats: int) -> tuple[Cost, Cost]:
    ours = _job(dask_ccam.matmul, a, b)
    theirs = partial(_run, da.matmul, *ours.args[1:])
    rounds = [(measure(client, ours), measure(client, theirs)) for _ in range(repeats)]
    return median([cost for cost, _ in rounds]), median([cost for _, cost in rounds])


def gram(repeats: int) -> Iterator[Line]:
    rng = da.random.default_rng(0)
    with local_cluster(WORKERS) as client:
        _warm_up(client)
        for shape, chunks in (((64_000, 1000), (4000, 1000)), ((8000, 3000), (2000, 1000))):
            x = rng.random(shape, chunks=chunks)
            ours, theirs = _compare(client, x.T, x, repeats)
            work = f"x.T @ x, {shape[0]} x {shape[1]} in {x.numblocks[0]} x {x.numblocks[1]} chunks"
            yield Line(work, ours.seconds, "da.matmul", theirs.seconds, 1)


def _pure_blas_seconds(products: int, side: int) -> float:
    """An eighth of the chunk products is timed, on the cores that the workers can use, with no Dask."""
    cores = min(WORKERS, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count())
    each = max(1, products // 8 // cores)

    def multiply(matrices: np.ndarray) -> None:
        for _ in range(each):
            np.matmul(matrices[0], matrices[1], out=matrices[2])

    operands = np.random.default_rng(0).random((cores, 3, side, side))
    with ThreadPoolExecutor(cores) as pool:
        return seconds(lambda: list(pool.map(multiply, operands))) * products / (each * cores)


def grid(repeats: int, persist: bool = False) -> Iterator[Line]:
    rng = da.random.default_rng(0)
    a, b = (rng.random((8000, 8000), chunks=1000) for _ in range(2))
    with local_cluster(WORKERS) as client:
        _warm_up(client)
        if persist:
            a, b = client.persist([a, b])
            wait([a, b])
        blas = [_pure_blas_seconds(8**3, 1000)]
        ours, theirs = _compare(client, a, b, repeats)
        blas = statistics.mean([*blas, _pure_blas_seconds(8**3, 1000)])
    work = "8 x 8 x 8 chunks of 1000" + ", persisted" * persist
    either = ours.seconds <= max(theirs.seconds / 1.3, 1.1 * blas)
    yield Line(work, ours.seconds, "da.matmul", theirs.seconds, 1 / 1.3, excused=either)
    yield Line(work, ours.seconds, "pure BLAS", blas, 1.1, excused=either)
    yield Line("  peak resident memory", ours.resident_mb, "da.matmul", theirs.resident_mb, 0.6, "MB")
    yield Line("  peak of chunks held", ours.held_mb, "da.matmul", theirs.held_mb, None, "MB")


def tiny(repeats: int) -> Iterator[Line]:
    """On a cluster, `da.matmul` takes minutes over the larger product, so there it gets the smaller."""
    warnings.simplefilter("ignore", da.PerformanceWarning)
    rng = da.random.default_rng(0)
    small, large = ([rng.random((4 * n, 4 * n), chunks=4) for _ in range(2)] for n in (16, 32))
    with dask.config.set(scheduler="sync"):
        local = side_by_side(_job(dask_ccam.matmul, *large), _job(da.matmul, *large), repeats=repeats)
    yield Line("32 x 32 x 32 chunks of 4, one thread", local[0], "da.matmul", local[1], 1)
    with local_cluster(WORKERS) as client:
        _warm_up(client)
        ours, theirs = _compare(client, *small, repeats)
        yield Line("16 x 16 x 16 chunks of 4, cluster", ours.seconds, "da.matmul", theirs.seconds, 1)
        job = _job(dask_ccam.matmul, *large)
        grown = median([measure(client, job) for _ in range(repeats)])
    yield Line(
        "32 x 32 x 32 chunks of 4, cluster", grown.seconds, "8 times the row above", 8 * ours.seconds, 1
    )
