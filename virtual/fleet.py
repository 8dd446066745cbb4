"""Whole jobs on many hosts, whose tasks wait for a device, timed in the faults that real clusters have."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from contextlib import nullcontext

import dask
import numpy as np
from distributed import Client, KilledWorker, wait
from numpy.testing import assert_allclose

import dask_ccam
from virtual.checks import quiet
from virtual.cluster import VirtualCluster
from virtual.loop import Hang
from virtual.processes import BROKEN, use_device
from virtual.servers import VirtualWorker

THREADS = 2
ROUNDS = 14
KILL_EVERY = 5.0  # seconds
WEATHERS = "calm", "sick", "uneven", "hang", "broken", "paused", "freeze", "spot"

Job = Callable[[], None]  # raises if its answer is wrong


def _trial(number: int, seconds: float) -> int:
    use_device(seconds)
    return number


def sweep(client: Client, workers: int) -> Job:
    """Twenty calls for each worker, whose costs differ by nature."""
    costs = np.random.default_rng(0).lognormal(0.3, 0.25, 20 * workers).tolist()
    numbers = list(range(len(costs)))
    return lambda: assert_allclose(client.gather(client.map(_trial, numbers, costs)), numbers)


def _average(*chunks: np.ndarray) -> np.ndarray:
    use_device(0.5)
    return np.mean(chunks, axis=0)


def stencil(client: Client, workers: int) -> Job:
    """Steps on a ring with four chunks for each worker."""
    size = 4 * workers
    values = np.random.default_rng(0).random(size)
    ring = [dask.delayed(np.full)(8192, value) for value in values]
    for _ in range(ROUNDS):
        ring = [dask.delayed(_average)(*(ring[(i + j) % size] for j in (-1, 0, 1))) for i in range(size)]
        values = sum(np.roll(values, j) for j in (-1, 0, 1)) / 3
    return lambda: assert_allclose(dask.compute(*map(dask.delayed(np.mean), ring)), values)


def _partition(seed: int) -> np.ndarray:
    return np.random.default_rng(seed).random((500, 20))


def _gradient(rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    use_device(1.0)
    return rows.T @ (rows @ weights - 1)


def train(client: Client, workers: int) -> Job:
    """Rounds over three partitions for each two workers. A round waits for all of them."""
    seeds = range(3 * workers // 2)
    wait(partitions := client.map(_partition, seeds))
    rows = np.concatenate([_partition(seed) for seed in seeds])

    def run() -> None:
        weights = np.zeros(20)
        for _ in range(ROUNDS):
            gradient = sum(client.gather(client.map(_gradient, partitions, weights=weights)))
            assert_allclose(gradient, rows.T @ (rows @ weights - 1))
            weights = weights - gradient / len(rows) / 10

    return run


JOBS = {job.__name__: job for job in (sweep, stencil, train)}


def _forecast(cluster: VirtualCluster, weather: str, calm: float, rng: random.Random) -> None:
    def strike(fault: Callable[[VirtualWorker], None]) -> None:
        fault(rng.choice([worker for worker in cluster.workers if worker.state.executing] or cluster.workers))

    midway: dict[str, Callable[[VirtualWorker], None]] = {
        "hang": lambda worker: worker.process.device.change(0.0),
        "broken": lambda worker: worker.process.device.change(BROKEN),
        "paused": cluster.pause,
        "freeze": lambda worker: worker.process.stop(),
    }
    if weather in midway:
        cluster.after(calm * rng.uniform(0.3, 0.6), strike, midway[weather])
    elif weather == "sick":
        cluster.after(0.3, strike, lambda worker: worker.process.device.change(0.1))
    elif weather == "uneven":
        for worker in cluster.workers[::2]:
            worker.process.device.change(0.5)
    elif weather == "spot":
        for moment in np.arange(0.8 * KILL_EVERY, 3 * calm, KILL_EVERY):
            cluster.after(moment, strike, lambda worker: cluster.kill(worker.process))


def seconds(
    job: str, workers: int, protected: bool, weather: str = "calm", calm: float = 0, seed: int = 0
) -> float:
    """Of one run: NaN if it raised, and infinity if it took three times the `calm` seconds."""
    with quiet(), VirtualCluster(workers, THREADS, seed=seed, nannies=True, validate=False) as cluster:
        if protected:
            dask_ccam.install(cluster.client)
        run, start = JOBS[job](cluster.client, workers), cluster.now
        _forecast(cluster, weather, calm, random.Random(seed))
        cluster.loop.deadline = cluster.loop.now + (3 * calm or math.inf)
        try:
            with dask_ccam.protect() if protected else nullcontext():
                run()
        except Hang:
            return math.inf
        except (OSError, KilledWorker):
            return math.nan
        return cluster.now - start
