"""Real processes that freeze around a write: two attempts never overlap, and none outlives its job."""

import os
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import dask
import dask.array as da
import h5py
import numpy as np
import pandas as pd
import psutil
import pytest
from cluster_tools import process_cluster, wait_until
from protect_tools import is_stopped, journal, note, overlaps, report, settle, stop_once, victim_of

import dask_ccam

BLOCKS = 9


def with_numpy(path, block):
    np.savetxt(path, block)


def with_pandas(path, block):
    pd.DataFrame(block).to_csv(path)


def with_hdf5(path, block):
    with h5py.File(path, "w") as file:
        file["block"] = block


def with_sqlite(path, block):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("create table blocks as select ?", (block.sum(),))


def by_appending(path, block):
    with open(path, "ab") as file:
        file.write(block.tobytes())


def with_a_subprocess(path, block):
    subprocess.run(["touch", path], check=True)


WRITERS = {
    "numpy": with_numpy,
    "pandas": with_pandas,
    "hdf5": with_hdf5,
    "sqlite": with_sqlite,
    "append": by_appending,
    "subprocess": with_a_subprocess,
    "lambda": lambda path, block: block.tofile(path),
}
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs SIGSTOP")


@pytest.fixture(scope="module")
def client():
    with process_cluster(3) as client:
        yield client


def export(block, write, folder, victim, moment, block_id=None):
    for step in ("before", "during", "after"):
        if step == moment:
            stop_once(victim)
        if step != "after":
            write(f"{folder}/{block_id[0]}-{step}-{os.getpid()}", block)
    return block[:1, :1]


def cases():
    for i, writer in enumerate(WRITERS):
        for j, moment in enumerate(["before", "during", "after"]):
            yield pytest.param(writer, moment, marks=() if (i + j) % 3 == 0 else pytest.mark.slow)


@pytest.mark.parametrize(("writer", "moment"), list(cases()))
def test_a_users_write_is_waited_for_and_happens_once(client, tmp_path, writer, moment):
    a = da.random.default_rng().random((BLOCKS * 10, 10), chunks=10)
    before = report(client)["fenced_workers"]
    with (
        victim_of(client) as (address, pid),
        dask.config.set({"ccam.fence-after": "0.1s"}),
        dask_ccam.protect(),
    ):
        saving = partial(export, write=WRITERS[writer], folder=tmp_path, victim=pid, moment=moment)
        future = client.compute(a.map_blocks(saving, chunks=(1, 1), meta=np.empty((0, 0))))
        wait_until(lambda: any(row["remedy"] for row in report(client)["waiting"]))
        assert {row["worker"] for row in report(client)["waiting"]} == {address}
        assert "dask_ccam.restartable" in repr(dask_ccam.report(client))
        psutil.Process(pid).resume()
        future.result()
        on_return = sorted(os.listdir(tmp_path))
    settle(client)
    assert sorted(os.listdir(tmp_path)) == on_return and len(on_return) == 2 * BLOCKS
    assert report(client)["fenced_workers"] == before


def journaled(block, folder, victim, child=False):
    note(folder, block, "begin")
    if child and os.getpid() == victim:
        Path(folder, "child").write_text(str(subprocess.Popen(["sleep", "600"]).pid))
    stop_once(victim)
    note(folder, block, "end")
    return block


starts_over = dask_ccam.restartable(journaled)


def test_a_started_write_is_repeated_once_its_worker_and_children_are_dead(client, tmp_path):
    before = report(client)["fenced_workers"]
    with victim_of(client) as (_, pid), dask.config.set({"ccam.fence-after": "0.5s"}), dask_ccam.protect():
        futures = client.map(starts_over, range(BLOCKS), folder=tmp_path, victim=pid, child=True)
        assert client.gather(futures) == list(range(BLOCKS))
        child = int((tmp_path / "child").read_text())
        for process in (pid, child):
            assert not psutil.pid_exists(process) or psutil.Process(process).status() == psutil.STATUS_ZOMBIE
    assert sorted(int(block) for _, block, step in journal(tmp_path) if step == "end") == list(range(BLOCKS))
    assert not overlaps(tmp_path)
    wait_until(lambda: report(client)["fenced_workers"] == before + 1)
    client.wait_for_workers(3)


@pytest.mark.parametrize("write", [journaled, starts_over, dask_ccam.once(journaled)], ids=list("abc"))
def test_a_write_that_has_not_started_moves_and_is_not_started_after_the_thaw(client, tmp_path, write):
    before = report(client)["fenced_workers"]
    with victim_of(client) as (_, pid), dask_ccam.protect():
        client.gather(client.map(abs, range(9), pure=False))
        psutil.Process(pid).suspend()
        client.gather(client.map(write, range(BLOCKS), folder=tmp_path, victim=0))
        assert is_stopped(pid)
    settle(client)
    assert len(journal(tmp_path)) == 2 * BLOCKS and report(client)["fenced_workers"] == before


class Counter:
    def ping(self):
        return "pong"


def draw():
    return np.random.default_rng().random(10**4)


def draw_and_write():
    with tempfile.TemporaryFile():
        return np.ones(10**4)


def used(client, address, func):
    future = client.submit(func, workers=[address], allow_other_workers=True, pure=False)
    future.result()
    return future


OBSTACLES = {
    "only copy": lambda client, address: client.scatter(np.ones(3), workers=[address], hash=False),
    "an actor": lambda client, address: client.submit(Counter, actor=True, workers=[address]).result(),
    "was not shown to come out the same": lambda client, address: used(client, address, draw),
    "is not known to be harmless": lambda client, address: used(client, address, draw_and_write),
    "fence-after is null": lambda client, address: None,
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_a_worker_that_must_live_is_waited_for_and_the_report_says_why(client, tmp_path, reason):
    before, limit = report(client)["fenced_workers"], None if "null" in reason else "0.1s"
    with victim_of(client) as (address, pid), dask.config.set({"ccam.fence-after": limit}):
        kept = OBSTACLES[reason](client, address)
        with dask_ccam.protect():
            futures = client.map(starts_over, range(BLOCKS), folder=tmp_path, victim=pid)
        wait_until(lambda: any(reason in row["reason"] for row in report(client)["waiting"]))
        wait_until(lambda: report(client)["workers"][address]["silence"] > 1)
        assert is_stopped(pid)
    client.gather(futures)
    del kept
    assert len(journal(tmp_path)) == 2 * BLOCKS and report(client)["fenced_workers"] == before


@dask_ccam.restartable
def write_under_the_gil(block, folder):
    import ctypes

    note(folder, block, "begin")
    ctypes.PyDLL(None).usleep(2_000_000 * (block == 0))
    note(folder, block, "end")


def test_a_worker_that_is_busy_under_the_gil_is_not_fenced(client, tmp_path):
    before = report(client)["fenced_workers"]
    with dask.config.set({"ccam.fence-after": "0.2s"}), dask_ccam.protect():
        client.gather(client.map(write_under_the_gil, range(BLOCKS), folder=tmp_path))
    assert len(journal(tmp_path)) == 2 * BLOCKS and report(client)["fenced_workers"] == before


def test_a_cancelled_write_ends_before_its_next_attempt_begins(client, tmp_path):
    with (
        victim_of(client) as (address, pid),
        dask.config.set({"ccam.fence-after": None}),
        dask_ccam.protect(),
    ):
        write = partial(client.submit, dask_ccam.once(journaled), 0, tmp_path, pid, key="again")
        future = write(workers=[address], allow_other_workers=True)
        wait_until(lambda: is_stopped(pid))
        future.cancel()
        wait_until(lambda: "again" not in client.cluster.scheduler.tasks)
        future = write(workers=[max(client.nthreads())])
        wait_until(lambda: report(client)["workers"][address]["silence"] > 1)
        assert len(journal(tmp_path)) == 1
    assert future.result() == 0 and not overlaps(tmp_path)
