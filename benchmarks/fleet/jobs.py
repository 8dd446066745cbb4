"""Jobs for a fleet, real or virtual. Their tasks spend their time in `use`, which waits for a device."""

from __future__ import annotations

import tempfile
from collections.abc import Callable

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client, wait
from numpy.testing import assert_allclose

THREADS = 2
ROUNDS = 14

Job = Callable[[], None]  # raises if its answer is wrong
Use = Callable[[float], None]


def sweep_costs(workers: int) -> list[float]:
    return np.random.default_rng(0).lognormal(0.3, 0.25, 20 * workers).tolist()


def _trial(number: int, seconds: float, use: Use) -> int:
    use(seconds)
    return number


def sweep(client: Client, workers: int, use: Use, seed: int) -> Job:
    """Twenty calls for each worker, whose costs differ by nature."""
    costs = sweep_costs(workers)
    numbers = list(range(seed, seed + len(costs)))

    def run() -> None:
        assert client.gather(client.map(_trial, numbers, costs, use=use)) == numbers

    return run


def _average(use: Use, *chunks: np.ndarray) -> np.ndarray:
    use(0.5)
    return np.mean(chunks, axis=0)


def stencil(client: Client, workers: int, use: Use, seed: int) -> Job:
    """Steps on a ring with four chunks for each worker."""
    size = 4 * workers
    values = np.random.default_rng(seed).random(size)
    ring = [dask.delayed(np.full)(8192, value) for value in values]
    for _ in range(ROUNDS):
        ring = [dask.delayed(_average)(use, *(ring[(i + j) % size] for j in (-1, 0, 1))) for i in range(size)]
        values = sum(np.roll(values, j) for j in (-1, 0, 1)) / 3
    return lambda: assert_allclose(dask.compute(*map(dask.delayed(np.mean), ring)), values)


def _partition(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).random((500, 20))


def _gradient(rows: np.ndarray, weights: np.ndarray, use: Use) -> np.ndarray:
    use(1.0)
    return rows.T @ (rows @ weights - 1)


def train(client: Client, workers: int, use: Use, seed: int) -> Job:
    """Rounds over three partitions for each two workers. A round waits for all of them."""
    seeds = range(seed, seed + 3 * workers // 2)
    wait(partitions := client.map(_partition, seeds))
    rows = np.concatenate(list(map(_partition, seeds)))

    def run() -> None:
        weights = np.zeros(20)
        for _ in range(ROUNDS):
            gradient = sum(client.gather(client.map(_gradient, partitions, weights=weights, use=use)))
            assert_allclose(gradient, rows.T @ (rows @ weights - 1))
            weights = weights - gradient / len(rows) / 10

    return run


def _table(seed: int) -> pd.DataFrame:
    return pd.DataFrame({"key": np.random.default_rng(seed).integers(0, 5000, 50), "value": 1})


def _read(seed: int, use: Use) -> pd.DataFrame:
    use(2.5)
    return _table(seed)


def _count(rows: pd.DataFrame, use: Use) -> pd.DataFrame:
    use(1.5)
    return rows.groupby("key").sum()


def shuffle(client: Client, workers: int, use: Use, seed: int) -> Job:
    """Seven slow reads for each worker, a peer-to-peer shuffle, and a slow summary of each part."""
    seeds = range(seed, seed + 7 * workers)
    expected = pd.concat(map(_table, seeds)).groupby("key").sum()

    def run() -> None:
        with tempfile.TemporaryDirectory() as folder:
            rows = dd.from_map(_read, seeds, use=use, meta=_table(0)[:0]).shuffle("key", shuffle_method="p2p")
            rows.map_partitions(_count, use, meta=expected[:0]).to_parquet(folder)
            pd.testing.assert_frame_equal(pd.read_parquet(folder).sort_index(), expected)

    return run


JOBS = {job.__name__: job for job in (sweep, stencil, train, shuffle)}
