"""Small jobs of every kind. Each runs on the current client, checks its own answer and returns its files."""

import time
from pathlib import Path

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import joblib
import numpy as np
import pandas as pd
import xarray as xr
from distributed import as_completed, wait
from numpy.testing import assert_allclose, assert_array_equal
from protect_tools import journal, note, overlaps

import dask_ccam


def square(x):
    time.sleep(0.01)  # so that a fault finds it running
    return x * x


@dask_ccam.restartable
def save(block, folder):
    note(folder, block, "begin")
    time.sleep(0.01)
    note(folder, block, "end")


def frame(rng):
    return pd.DataFrame({"key": rng.integers(0, 50, 2000), "value": rng.random(2000)})


def futures(client, rng, folder):
    numbers = rng.integers(0, 10**6, 12).tolist()
    squares = client.map(square, numbers)
    wait(squares)
    assert sorted(future.result() for future in as_completed(squares)) == sorted(n * n for n in numbers)
    assert client.gather(squares, direct=True) == [n * n for n in numbers]


def delayed(client, rng, folder):
    numbers = rng.integers(0, 10**6, 12).tolist()
    assert dask.delayed(sum)([dask.delayed(square)(n) for n in numbers]).compute() == np.dot(numbers, numbers)


def bag(client, rng, folder):
    numbers = rng.integers(0, 9, 40)
    counts = dict(db.from_sequence(numbers.tolist(), npartitions=8).map(square).frequencies())
    assert counts == pd.Series(numbers**2).value_counts().to_dict()


def with_joblib(client, rng, folder):
    numbers = rng.integers(0, 10**6, 12).tolist()
    with joblib.parallel_config("dask", client=client):
        assert joblib.Parallel()(joblib.delayed(square)(n) for n in numbers) == [n * n for n in numbers]


def own_writes(client, rng, folder):
    client.gather(client.map(save, range(8), folder=folder))
    assert not overlaps(folder) and len({block for _, block, step in journal(folder) if step == "end"}) == 8


def zarr(client, rng, folder):
    values = rng.random((24, 16))
    field = xr.DataArray(values, dims=("time", "x")).chunk(time=6, x=8)
    (field - field.mean("time")).to_dataset(name="t").to_zarr(folder, consolidated=False)
    assert_allclose(xr.open_zarr(folder, chunks=None, consolidated=False).t, values - values.mean(axis=0))


def csv(client, rng, folder):
    rows = frame(rng)
    paths = dd.from_pandas(rows, npartitions=6).to_csv(f"{folder}/*.csv", index=False)
    assert_allclose(pd.concat(map(pd.read_csv, paths)), rows)


def shuffle(client, rng, folder):
    rows = frame(rng)
    shuffled = dd.from_pandas(rows, npartitions=6).shuffle("key", shuffle_method="p2p")
    shuffled.map_partitions(lambda part: part.groupby("key").median()).to_parquet(folder)
    assert_allclose(pd.read_parquet(folder).sort_index(), rows.groupby("key").median())


def merge(client, rng, folder):
    left, right = frame(rng), frame(rng).drop_duplicates("key")
    lazy = (dd.from_pandas(rows, npartitions=4) for rows in (left, right))
    merged = dd.merge(*lazy, on="key", shuffle_method="p2p", broadcast=False)
    assert_allclose(merged.sum().compute(), left.merge(right, on="key").sum())


def rechunk(client, rng, folder):
    values = rng.random((24, 24))
    assert_array_equal(
        da.from_array(values, (4, -1)).map_blocks(square).rechunk((-1, 4), method="p2p"), values**2
    )


def product(client, rng, folder):
    values = rng.random((60, 40))
    x = da.from_array(values, 20)
    da.to_npy_stack(folder, dask_ccam.matmul(x, x.T, redundancy=1))
    assert_allclose(da.from_npy_stack(folder).compute(scheduler="sync"), values @ values.T)


JOBS = [futures, delayed, bag, with_joblib, own_writes, zarr, csv, shuffle, merge, rechunk, product]


def files(folder):
    stats = {path: path.stat() for path in Path(folder).rglob("*")}
    return {path: (stat.st_size, stat.st_mtime_ns) for path, stat in stats.items()}


def run(job, client, seed, folder):
    folder.mkdir()
    job(client, np.random.default_rng(seed), folder)
    return files(folder)
