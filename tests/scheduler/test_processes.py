"""Real worker processes that are stopped, slowed and killed."""

import contextlib
import ctypes
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import dask.array as da
import numpy as np
import psutil
import pytest
from cluster_tools import KillBudget, process_cluster, wait_until
from distributed import Client
from numpy.testing import assert_allclose, assert_array_equal

import dask_ccam
from dask_ccam import testing


@pytest.fixture(scope="module")
def client():
    with process_cluster(4) as client:
        yield client


def report(client):
    return dask_ccam.report(client).to_dict()


def heavy_product(seed, **options):
    rng = da.random.default_rng(seed)
    a, b = rng.random((2400, 1500), chunks=(600, 1500)), rng.random((1500, 1200), chunks=(1500, 600))
    return dask_ccam.matmul(a, b, **options).sum(axis=0), (a.sum(axis=0) @ b).compute(scheduler="sync")


def test_a_frozen_process_is_not_waited_for(client):
    x, expected = heavy_product(0)
    address = next(iter(client.nthreads()))
    with testing.freeze(client, address):
        assert_allclose(x.compute(), expected)
        wait_until(lambda: report(client)["workers"][address]["state"] == "unresponsive")
    wait_until(lambda: report(client)["workers"][address]["state"] == "healthy")


def test_a_slow_process_is_suspected_and_taken_back(client):
    address = next(iter(client.nthreads()))
    start = time.time()

    def suspected():
        x, expected = heavy_product(random.randrange(1 << 30))
        assert_allclose(x.compute(), expected)
        return any(e["worker"] == address and e["time"] > start for e in report(client)["events"])

    with testing.slow(client, address, 30):
        wait_until(suspected, timeout=120)
    wait_until(lambda: report(client)["workers"][address]["state"] == "healthy")


def hold_the_gil(block):
    ctypes.PyDLL(None).usleep(2_500_000)
    return block


@pytest.mark.skipif(sys.platform == "win32", reason="needs usleep")
def test_a_task_that_holds_the_gil_costs_only_work(client):
    a = da.ones((8, 8), chunks=8).map_blocks(hold_the_gil, meta=np.empty((0, 0)))
    assert_array_equal(dask_ccam.matmul(a, da.ones((8, 24), chunks=8)).compute(), np.full((8, 24), 8.0))


def test_faults_name_a_bad_worker_or_factor(client):
    with pytest.raises(ValueError, match="no worker"):
        testing.kill(client, "nobody")
    with pytest.raises(ValueError, match="factor"), testing.slow(client, 0, 0.5):
        pass


def test_restart(client):
    client.restart()
    x, expected = heavy_product(1, redundancy=1)
    assert_allclose(x.compute(), expected)


def random_job(seed):
    """A lazy result and its value. Neighbouring seeds give the same job, so that the clients share some."""
    rng = np.random.default_rng(seed // 2 if seed % 6 < 2 else seed + 10**6)
    rows, inner, columns = (int(n) * 150 for n in rng.integers(1, 5, 3))
    dtype = [float, float, np.int64][rng.integers(3)]
    lazy = da.random.default_rng(int(rng.integers(1 << 30)))
    a, b = (
        (lazy.random(shape, chunks=150) * 100).astype(dtype) for shape in [(rows, inner), (inner, columns)]
    )
    options = {
        "redundancy": ["auto", 0, 1, 2][rng.integers(4)],
        "code": ["rkrp", "rkrp", "orthopoly", "replication"][rng.integers(4)],
    }
    finish = [
        lambda matmul, a, b: matmul(a, b),
        lambda matmul, a, b: (matmul(a, b) + 1).sum(axis=0),
        lambda matmul, a, b: matmul(matmul(a, b), b.T)[:200],
        lambda matmul, a, b: matmul(a.T, a),
    ][rng.integers(4)]
    expected = finish(np.matmul, a.compute(scheduler="sync"), b.compute(scheduler="sync"))
    return finish(lambda x, y: dask_ccam.matmul(x, y, **options), a, b), expected


def run_jobs(client, seeds, kills):
    for seed in seeds:
        x, expected = random_job(seed)
        with kills.job():
            if seed % 7 == 0:
                abandoned = client.compute(x + 1)
                time.sleep(0.03)
                abandoned.cancel()
            result = client.compute(x).result(timeout=150)
        assert_allclose(result, expected, rtol=1e-9, err_msg=f"job {seed}")


def storm(client, seed, over, kills):
    rng, cluster = random.Random(seed), client.cluster
    while not over.wait(rng.uniform(0.0, 0.4)):
        workers = sorted(cluster.scheduler.workers)
        fault = rng.choice(["freeze"] * 5 + ["slow", "slow", "kill", "add"])
        # The worker that was picked may be the one that is still dying of the last fault.
        with contextlib.suppress(ValueError, OSError, KeyError, psutil.Error):
            if fault == "add":
                cluster.scale(min(6, len(cluster.workers) + 1))
            elif fault == "kill" and len(workers) > 3 and kills.take():
                testing.kill(client, rng.choice(workers))
            elif fault != "kill":
                with getattr(testing, fault)(client, rng.choice(workers)):
                    over.wait(rng.uniform(0.2, 2.5))


@pytest.mark.parametrize("jobs", [12, pytest.param(200, marks=[pytest.mark.slow, pytest.mark.timeout(1200)])])
def test_chaos(jobs):
    over, kills = threading.Event(), KillBudget()
    with (
        process_cluster(4) as client,
        Client(client.cluster, set_as_default=False) as other,
        ThreadPoolExecutor(3) as pool,
    ):
        faults = pool.submit(storm, client, jobs, over, kills)
        try:
            runs = [
                pool.submit(run_jobs, each, range(i, jobs, 2), kills)
                for i, each in enumerate([client, other])
            ]
            for run in runs:
                run.result()
        finally:
            over.set()
        faults.result()
