"""The products that are timed."""

from __future__ import annotations

from functools import partial

import dask.array as da
import numpy as np
from distributed import Client, wait

from benchmarks.storm import spark
from benchmarks.storm.workload import Draw, Job, Library, Workload


def _product(library: Library, a: da.Array, b: da.Array, persist: bool = False, **options: int) -> Job:
    """A product followed by ordinary Dask work, which has to get past the fault as well."""
    weights = np.linspace(1, 2, a.shape[0])[:, None]
    expected = ((a * weights).sum(axis=0) @ b).compute(scheduler="threads")
    if persist:
        a, b = a.persist(), b.persist()
        wait([a, b])
    matmul = partial(library.matmul, **options) if library else da.matmul
    return Job(lambda: (matmul(a, b) * weights).sum(axis=0).compute(), expected)


def wave(library: Library, client: Client, draw: Draw, **options: int) -> Job:
    """Six block products on eight workers; the inputs are produced inside the job."""
    rng, side, inner = da.random.default_rng(draw.seed), draw(1500), draw(2000)
    a = rng.random((3 * side, inner), chunks=(side, inner))
    b = rng.random((inner, 2 * side), chunks=(inner, side))
    return _product(library, a, b, **options)


def grid(library: Library, client: Client, draw: Draw) -> Job:
    """Sixty-four block products of inputs persisted beforehand, some on the faulty worker."""
    rng, side = da.random.default_rng(draw.seed), draw(900)
    a, b = (rng.random((4 * side, 4 * side), chunks=side) for _ in range(2))
    return _product(library, a, b, persist=True)


def gram(library: Library, client: Client, draw: Draw) -> Job:
    """Tall and skinny x.T @ x: one output block, so only the inner axis is split."""
    rows, columns = draw(8000), draw(1000)
    x = da.random.default_rng(draw.seed).random((16 * rows, columns), chunks=(rows, columns))
    return _product(library, x.T, x)


def steps(library: Library, client: Client, draw: Draw) -> Job:
    """Twelve products with one scattered operand, which the cluster cannot recompute."""
    rng, shape = np.random.default_rng(draw.seed), (draw(2100), draw(3000))
    blocks = [rng.random(shape) for _ in range(8)]
    xs = rng.random((12, shape[1], 32))
    expected = np.concatenate([block @ xs for block in blocks], axis=1)
    homes = list(client.nthreads())
    futures = [client.scatter(x, workers=[homes[i % len(homes)]], hash=False) for i, x in enumerate(blocks)]
    a = da.concatenate([da.from_delayed(future, shape, float) for future in futures])
    if library:
        a = library.encode(a, redundancy=2)
    else:
        wait(a := a.persist())
    return Job(lambda: np.stack([(a @ x).compute() for x in xs]), expected)


WORKLOADS = {
    "wave": Workload("A product of six blocks", wave, calm=0.8, fault=1.05, uneven=1.15, spark=spark.wave),
    "parity": Workload(
        "The same with `redundancy=2`", partial(wave, redundancy=2), calm=0.95, fault=1.3, uneven=1.6
    ),
    "grid": Workload("4 x 4 x 4 persisted chunks", grid, calm=0.85, fault=1.1, uneven=1.2),
    "gram": Workload("Tall `x.T @ x`", gram, calm=1.0, fault=1.25, uneven=1.45),
    "steps": Workload(
        "Repeated `A @ x` on encoded data", steps, calm=0.7, fault=0.9, uneven=1.0, spark=spark.steps
    ),
}
