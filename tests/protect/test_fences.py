"""A worker is ended only to free a write that can start over, and only when nothing else is repeated."""

import asyncio
import contextlib
import os
import subprocess
import sys
import time
import uuid
from functools import partial

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import psutil
import pytest
import xarray as xr
from cluster_tools import process_cluster, wait_until
from dask._task_spec import Task
from dask.delayed import Delayed
from distributed import Client, Lock, Semaphore
from protect_tools import (
    is_stopped,
    journal,
    note,
    on,
    protected,
    report,
    settle,
    silent_for,
    stop_once,
    victim_of,
    waited_for,
)

import dask_ccam
from dask_ccam._protect import nanny

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs SIGSTOP and confinement")
CONFIG = {"distributed.scheduler.locks.lease-timeout": "1h", "distributed.worker.preload": ["dask.dataframe"]}
VALUES = np.arange(144.0).reshape(12, 12)


@pytest.fixture(scope="module")
def cluster():
    with process_cluster(3, CONFIG, threads_per_worker=2) as client:
        yield client


@pytest.fixture
def client(cluster):
    wait_until(lambda: len(cluster.nthreads()) == 3 and len(report(cluster)["workers"]) == 3, 60)
    cluster.run(lambda: __import__("test_fences").__name__)
    return cluster


def fenced(client):
    return report(client)["fenced_workers"]


class Trap:
    """Freezes whichever worker is the first to meet the value 0."""

    def __init__(self, client, folder):
        settle(client)
        client.run(lambda: os.environ.pop("FROZE", None))
        self.pids, self.sprung = client.run(os.getpid), folder / "sprung"

    def __call__(self, value, folder=None):
        """A user's function, which has an effect if it is given a folder."""
        if folder:
            note(folder, "called")
        numbers = np.asarray(value.split() if isinstance(value, str) else value, float)
        if (numbers == 0).any() and os.getpid() in self.pids.values() and not self.sprung.exists():
            stop_once(os.getpid())
        return value

    @contextlib.contextmanager
    def victim(self):
        wait_until(lambda: any(map(is_stopped, self.pids.values())))
        self.sprung.touch()
        ((address, pid),) = (item for item in self.pids.items() if is_stopped(item[1]))
        try:
            yield address, pid
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(pid).resume()


def to_zarr(func, path):
    return da.to_zarr(da.from_array(VALUES, (1, 12)).map_blocks(func, meta=VALUES), path, compute=False)


def rechunked_to_zarr(func, path):
    x = da.from_array(VALUES, (12, 2)).rechunk((1, 12), method="p2p")
    return da.to_zarr(x.map_blocks(func, meta=VALUES), path, compute=False)


def to_textfiles(func, path):
    lines = db.from_sequence([" ".join(map(str, row)) for row in VALUES], 1).map(func)
    return dask.delayed(lines.to_textfiles(f"{path}/*.txt", compute=False))


def frame():
    return dd.from_pandas(pd.DataFrame(VALUES).rename(columns=str), npartitions=12)


def to_parquet(func, path):
    rows = frame().map_partitions(func, meta=frame()._meta)
    return rows.to_parquet(path, name_function=lambda i: f"{i:02}.parquet", compute=False)


def shuffled_to_parquet(func, path):
    rows = frame().shuffle("0", shuffle_method="p2p").map_partitions(func, meta=frame()._meta)
    return rows.to_parquet(path, compute=False)


def read_parquet(path):
    return pd.read_parquet(path).sort_index().to_numpy()


WRITES = {
    to_zarr: lambda path: da.from_zarr(path).compute(scheduler="sync"),
    rechunked_to_zarr: lambda path: da.from_zarr(path).compute(scheduler="sync"),
    to_textfiles: lambda path: [np.loadtxt(part) for part in sorted(path.iterdir())],
    to_parquet: read_parquet,
    shuffled_to_parquet: read_parquet,
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_behind_a_pure_function_does_not_wait(client, tmp_path, write):
    trap = Trap(client, tmp_path)
    with protected():
        future = client.compute(write(trap, tmp_path / "out"))
    with trap.victim():
        future.result(timeout=40)
    np.testing.assert_array_equal(WRITES[write](tmp_path / "out"), VALUES)


@pytest.mark.parametrize("write", WRITES)
def test_a_write_behind_a_function_with_effects_is_waited_for(client, tmp_path, write):
    before, trap = fenced(client), Trap(client, tmp_path)
    with protected():
        future = client.compute(write(partial(trap, folder=tmp_path), tmp_path / "out"))
    with trap.victim() as (address, _):
        waited_for(client, "is not known to be harmless: it opened")
        silent_for(client, address, 2)
    future.result(timeout=40)
    settle(client)
    np.testing.assert_array_equal(WRITES[write](tmp_path / "out"), VALUES)
    assert len(journal(tmp_path)) == 12 and fenced(client) == before


def rows_of(i, kind, folder):
    if kind == "with effects":
        note(folder, i)
    # Too many for the scheduler to keep, which would spare the restart.
    rng = np.random.default_rng(None if kind == "unseeded" else i)
    return pd.DataFrame({"id": np.arange(3000 * i, 3000 * i + 3000), "key": rng.integers(1, 1000, 3000)})


@pytest.mark.parametrize("kind", ["pure", "with effects", "unseeded"])
def test_a_shuffle_restarts_only_if_what_feeds_it_is_shown_to_be_harmless(client, tmp_path, kind):
    meta, trap = rows_of(0, "pure", None)[:0], Trap(client, tmp_path)
    rows = dd.from_map(rows_of, range(12), args=[kind, tmp_path], meta=meta)
    with protected():
        future = client.compute(rows.shuffle("key", shuffle_method="p2p").map_partitions(trap, meta=meta))
    with trap.victim():
        if kind == "pure":
            future.result(timeout=40)
        else:
            waited_for(client, "cannot restart: " + ("it needs" if kind == "with effects" else "an input"))
    assert sorted(future.result(timeout=40).id) == list(range(36_000))
    assert len(journal(tmp_path)) == 12 * (kind == "with effects")


@dask_ccam.restartable
def replace(path, victim, after=None):
    while after and not after.exists():
        time.sleep(0.02)
    with open(path, "w") as file:
        stop_once(victim)
        file.write("whole")


def append(folder):
    note(folder, "row")
    while not (folder / "go").exists():
        time.sleep(0.02)


@pytest.mark.parametrize(
    ("whose", "reason"),
    [
        ("another client's", "is not protected and may have effects"),
        ("cancelled", "was cancelled"),
        ("the same job's", "must not run again"),
        ("never fenced", "fence-after is null for the job"),
    ],
)
def test_another_task_on_the_worker_forbids_the_fence(client, tmp_path, whose, reason):
    before = fenced(client)
    with victim_of(client) as (address, pid), Client(client.scheduler.address, set_as_default=False) as other:
        if whose in ("another client's", "cancelled"):
            theirs = other.submit(append, tmp_path, **on(address))
        else:
            with protected(None if whose == "never fenced" else "0.3s"):
                func = dask_ccam.restartable(append) if whose == "never fenced" else append
                theirs = client.submit(func, tmp_path, **on(address))
        wait_until(lambda: journal(tmp_path))
        with protected():
            ours = client.submit(replace, tmp_path / "out", pid, tmp_path / "now", **on(address))
        wait_until(lambda: len(client.cluster.scheduler.plugins["ccam"].agents.states[address].running) == 2)
        if whose == "cancelled":
            theirs.cancel()
        (tmp_path / "now").touch()
        waited_for(client, reason)
        silent_for(client, address, 1.5)
        (tmp_path / "go").touch()
        psutil.Process(pid).resume()
        client.gather(ours)
    assert len(journal(tmp_path)) == 1 and fenced(client) == before


@dask_ccam.restartable
def under_locks(path, victim):
    with Lock("file"), Semaphore(1, "slots"):
        replace(path, victim)


def test_the_leases_of_a_fenced_worker_are_freed(client, tmp_path):
    with victim_of(client) as (address, pid), protected():
        client.submit(under_locks, tmp_path / "out", pid, **on(address)).result(timeout=40)
    assert (tmp_path / "out").read_text() == "whole"


def locking(path, victim):
    with Lock("file"):
        stop_once(victim)
        path.touch()


def test_a_trial_finds_a_thread_though_all_wait_for_the_frozen_workers_lock(client, tmp_path):
    write, same = dask_ccam.restartable(locking), lambda path: path
    with victim_of(client) as (address, pid), protected("3s"):
        fused = Task("fused", write, Task(None, same, tmp_path / "0"), pid)
        with Lock("file"):
            first = client.compute(Delayed("fused", {"fused": fused}), **on(address))
            wait_until(
                lambda: client.cluster.scheduler.extensions["semaphores"].metrics["pending"]["file"] == 1
            )
            others = client.map(
                write,
                [tmp_path / str(i) for i in range(1, 9)],
                victim=0,
                workers=list(set(client.nthreads()) - {address}),
            )
            wait_until(
                lambda: client.cluster.scheduler.extensions["semaphores"].metrics["pending"]["file"] == 5
            )
        client.gather([first, *others])
    assert len(os.listdir(tmp_path)) == 9


def test_a_netcdf_file_is_whole_after_a_fence(tmp_path):
    # With two threads in a worker, xarray can take its locks in opposite orders.
    with process_cluster(3, CONFIG) as client:
        client.run(lambda: __import__("test_fences").__name__)
        trap = Trap(client, tmp_path)
        dataset = xr.Dataset(
            {"v": (("i", "j"), da.from_array(VALUES, (1, 12)).map_blocks(trap, meta=VALUES))}
        )
        with protected():
            future = client.compute(dataset.to_netcdf(tmp_path / "out.nc", engine="netcdf4", compute=False))
        with trap.victim():
            future.result(timeout=40)
        del future
        assert fenced(client) == 1
    with xr.open_dataset(tmp_path / "out.nc") as written:
        np.testing.assert_array_equal(written.v, VALUES)


def test_a_fence_leaves_no_half_written_chunk_of_zarrs(tmp_path):
    names = ["0.0", f"0.{uuid.uuid4().hex}.partial"]
    script = f"import time; files = [open(name, 'w') for name in {names}]; print(flush=True); time.sleep(600)"
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        asyncio.run(nanny.end(psutil.Process(writer.pid)))
    assert os.listdir(tmp_path) == ["0.0"]


def test_the_scheduler_can_forbid_every_fence(tmp_path):
    with process_cluster(2, {"ccam.fence-after": None}) as client:
        with victim_of(client) as (address, pid):
            with protected("1s"):  # this scheduler shares the client's settings meanwhile
                future = client.submit(replace, tmp_path / "out", pid, **on(address))
            waited_for(client, "null on the scheduler")
            silent_for(client, address, 1.5)
        future.result()
        del future
        assert fenced(client) == 0
