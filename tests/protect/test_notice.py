"""SIGTERM, sent to real `dask worker` processes."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from cluster_tools import process_cluster, wait_until
from protect_tools import journal, note

import dask_ccam


@contextlib.contextmanager
def cli_workers(client, *options, **environment):
    """One `dask worker` for each string of options, once each takes notice."""
    command = [
        sys.executable,
        "-m",
        "distributed.cli.dask_worker",
        client.scheduler.address,
        "--nthreads",
        "1",
    ]
    command += ["--host", "127.0.0.1", "--no-dashboard"]
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    quiet = {"stderr": subprocess.DEVNULL, "start_new_session": True, "env": env}
    expected = len(client.nthreads()) + len(options)
    processes = [subprocess.Popen([*command, *each.split()], **quiet) for each in options]
    try:
        client.wait_for_workers(expected, timeout=60)
        with dask_ccam.protect():
            client.submit(abs, 1, pure=False).result()
            wait_until(
                lambda: all(client.run(lambda dask_worker: "ccam-steward" in dask_worker.plugins).values())
            )
            wait_until(
                lambda: all(
                    client.run(lambda dask_worker: "ccam" in dask_worker.plugins, nanny=True).values()
                )
            )
            yield processes
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def step(name, state, folder, seconds=0.2):
    note(folder, name, "begin")
    time.sleep(seconds)
    return state + 1


def test_half_of_the_workers_get_sigterm_in_a_job_on_scattered_data(tmp_path):
    with process_cluster(3) as client, cli_workers(client, "--nanny", "--nanny", "--no-nanny") as leaving:
        level = client.scatter([np.zeros(50_000) for _ in range(12)], hash=False)
        for depth in range(4):
            level = client.map(step, [f"{depth}.{i}" for i in range(12)], level, folder=str(tmp_path))
        wait_until(lambda: len(journal(tmp_path)) > 15)
        leaving[0].terminate()
        os.killpg(leaving[1].pid, signal.SIGTERM)  # as a batch queue does
        leaving[2].terminate()
        assert [result[0] for result in client.gather(level)] == [4] * 12
        assert len(journal(tmp_path)) == 48
        assert [process.wait(20) for process in leaving] == [0, 0, 0]
        assert len(client.nthreads()) == 3
        del level


@pytest.mark.parametrize("option", ["--nanny", "--no-nanny"])
@pytest.mark.parametrize(("notice", "signals"), [("1S", 1), ("1h", 2)])
def test_a_worker_leaves_at_its_deadline_or_a_second_signal(tmp_path, option, notice, signals):
    with process_cluster(0) as client, cli_workers(client, option, DASK_CCAM__NOTICE=notice) as (process,):
        future = client.submit(step, "long", 0, str(tmp_path), 3600)
        wait_until(lambda: journal(tmp_path))
        worker = psutil.Process(int(journal(tmp_path)[0][0]))
        process.terminate()
        if signals == 2:
            wait_until(
                lambda: any("notice" in each["message"] for each in dask_ccam.report().to_dict()["events"])
            )
            assert worker.is_running() and process.poll() is None
            process.terminate()
        process.wait(30)
        assert not worker.is_running() and not future.done()
        del future


def end_a_fork():
    child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(3600,))
    multiprocessing.current_process()._config["daemon"] = False
    child.start()
    time.sleep(0.2)
    child.terminate()
    child.join(20)
    return child.exitcode


def test_a_tasks_fork_and_the_users_process_are_ended_as_before():
    before = signal.getsignal(signal.SIGTERM)
    with process_cluster(1) as client, dask_ccam.protect():
        client.submit(abs, 1).result()
        wait_until(lambda: all(client.run(lambda: callable(signal.getsignal(signal.SIGTERM))).values()))
        assert client.submit(end_a_fork).result() == -signal.SIGTERM
        assert signal.getsignal(signal.SIGTERM) is before and len(client.nthreads()) == 1


def test_a_new_worker_loads_only_what_its_tasks_need():
    with process_cluster(1) as client, dask_ccam.protect():
        first = set(client.nthreads())
        client.gather(client.map(abs, range(3)))
        client.cluster.scale(2)
        wait_until(
            lambda: sum(client.run(lambda dask_worker: "ccam-steward" in dask_worker.plugins).values()) == 2
        )
        (new,) = set(client.nthreads()) - first
        loaded = client.run(eval, "list(__import__('sys').modules)", workers=[new])[new]
        assert {"numba", "scipy", "dask.array", "pandas"}.isdisjoint(loaded)
