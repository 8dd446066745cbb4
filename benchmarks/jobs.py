"""Whole jobs under whole-worker faults, with `protect()` as the only change to the user's code.

    python -m benchmarks jobs                           every job in every weather
    python -m benchmarks jobs table -w freeze --runs 2  some of them
    python -m benchmarks jobs table --engine dask       plain Dask in the same weather

The method, the options and the exit status are those of `storm`. Needs xarray, zarr and pyarrow.
The jobs last seconds where real ones last minutes, so `ccam.fence-after` is cut to one second.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from contextlib import nullcontext

import dask
import dask.array as da
import numpy as np
from distributed import Client, wait

from benchmarks.storm import command
from benchmarks.storm.workload import Draw, Job, Library, Workload


def _protected(library: Library, work: Callable[[], np.ndarray]) -> Callable[[], np.ndarray]:
    def run() -> np.ndarray:
        with dask.config.set({"ccam.fence-after": "1s"}), library.protect() if library else nullcontext():
            return work()

    return run


def futures(library: Library, client: Client, draw: Draw) -> Job:
    """Forty calls of the user's own function, through `map` and `gather`."""
    seeds, length = range(draw.seed, draw.seed + 40), draw(500_000)

    def trial(seed: int) -> float:
        rng = np.random.default_rng(seed)
        return sum(float(np.sort(rng.random(length))[length // 500]) for _ in range(12))

    expected = np.array([trial(seed) for seed in seeds])
    return Job(_protected(library, lambda: np.array(client.gather(client.map(trial, seeds)))), expected)


def climate(library: Library, client: Client, draw: Draw) -> Job:
    """Zarr to Zarr through xarray: monthly anomalies and a function of the user's. No product in it."""
    import xarray as xr

    folder, height, width = tempfile.TemporaryDirectory(), draw(40), draw(25)
    values = np.random.default_rng(draw.seed).random((480, 4 * height, 8 * width), "f4")
    field = xr.DataArray(values, dims=("time", "y", "x"), coords={"month": ("time", np.arange(480) % 12)})
    encoding = {"t": {"chunks": (480, height, width)}}
    field.to_dataset(name="t").to_zarr(f"{folder.name}/in", encoding=encoding, consolidated=False)

    def ranked(t: xr.DataArray) -> xr.DataArray:
        anomaly = t.astype(float).coarsen(time=12).construct(time=("year", "m"))
        anomaly = (anomaly - anomaly.mean("year")).drop_vars("month")
        return xr.apply_ufunc(
            lambda x: np.sort(np.tanh(x), axis=-1),
            anomaly,
            input_core_dims=[["year"]],
            output_core_dims=[["rank"]],
            dask="parallelized",
            output_dtypes=[float],
            dask_gufunc_kwargs={"output_sizes": {"rank": 40}},
        )

    def work() -> np.ndarray:
        source = xr.open_zarr(f"{folder.name}/in", consolidated=False).t
        ranked(source).to_dataset(name="r").to_zarr(f"{folder.name}/out", consolidated=False)
        written = xr.open_zarr(f"{folder.name}/out", chunks=None, consolidated=False)
        return written.r[:, ::height, ::width].values

    return Job(_protected(library, work), ranked(field[:, ::height, ::width]).values)


def table(library: Library, client: Client, draw: Draw) -> Job:
    """Parquet to Parquet through a peer-to-peer shuffle."""
    import dask.dataframe as dd
    import pandas as pd

    folder, rng, length = tempfile.TemporaryDirectory(), np.random.default_rng(draw.seed), draw(6_000_000)
    rows = pd.DataFrame({"key": rng.integers(0, draw(50_000), length), "value": rng.random(length)})
    with dask.config.set(scheduler="sync"):
        dd.from_pandas(rows, npartitions=16).to_parquet(f"{folder.name}/in", write_index=False)

    def work() -> np.ndarray:
        shuffled = dd.read_parquet(f"{folder.name}/in").shuffle("key", shuffle_method="p2p")
        shuffled.map_partitions(lambda part: part.groupby("key").median()).to_parquet(f"{folder.name}/out")
        return pd.read_parquet(f"{folder.name}/out").sort_index().value.to_numpy()

    return Job(_protected(library, work), rows.groupby("key").value.median().to_numpy())


def kept(library: Library, client: Client, draw: Draw) -> Job:
    """Four passes over a persisted 3-D array that was scattered, so that nothing can recompute it."""
    rng, homes, shape = np.random.default_rng(draw.seed), list(client.nthreads()), (20, draw(200), draw(200))
    blocks = [rng.random(shape) for _ in range(32)]
    scattered = [client.scatter(x, workers=[homes[i % len(homes)]], hash=False) for i, x in enumerate(blocks)]
    x = da.concatenate([da.from_delayed(future, shape, float) for future in scattered])
    x = library.persist(x, redundancy=2) if library else x.persist()
    wait(x)

    def passes(x: np.ndarray | da.Array) -> np.ndarray:
        return np.array([np.asarray(np.sin(x * step).sum()) for step in range(1, 5)])

    return Job(_protected(library, lambda: passes(x)), sum(map(passes, blocks)))


def loop(library: Library, client: Client, draw: Draw) -> Job:
    """Power iteration on a persisted matrix, written for plain Dask. Its steps are too short for rescue."""
    rows, columns = draw(2000), draw(3000)
    a = da.random.default_rng(draw.seed).random((8 * rows, columns), chunks=(rows, columns)).persist()
    wait(a)

    def iterate(steps: int) -> np.ndarray:
        x = np.linspace(1, 2, columns * 16).reshape(columns, 16)
        for _ in range(steps):
            x = (a @ x).compute()[:columns]
            x /= np.linalg.norm(x, axis=0)
        return x

    expected = iterate(10)
    _protected(library, lambda: iterate(4))()  # the loop has been running for a while
    return Job(_protected(library, lambda: iterate(10)), expected)


JOBS = {
    "futures": Workload("Forty calls through `client.map`", futures, calm=1.05, fault=1.4, uneven=1.5),
    "climate": Workload("Zarr to Zarr through xarray", climate, calm=1.05, fault=1.6, uneven=1.5),
    "table": Workload("Parquet to Parquet through a shuffle", table, calm=1.05, fault=2.0, uneven=1.8),
    "kept": Workload("Passes over scattered data, with `persist`", kept, calm=1.05, fault=1.6, uneven=2.0),
    "loop": Workload("Power iteration on a persisted matrix", loop, calm=0.9, fault=1.1, uneven=1.2),
}


def main() -> int:
    return command.run(JOBS, __doc__)
