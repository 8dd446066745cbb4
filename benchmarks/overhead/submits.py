"""What `protect()` costs a program that submits its tasks one by one.

Measures the CPU time of the scheduler's and the workers' processes with and without it, in turns.
"""

from __future__ import annotations

import contextlib
import logging
import time

import numpy as np
from distributed import Client
from distributed.deploy.subprocess import SubprocessCluster

import dask_ccam
from benchmarks.harness.paced import HOST

LIMIT = 1.15


def _cpu_seconds(client: Client) -> np.ndarray:
    return np.array([client.run_on_scheduler(time.process_time), sum(client.run(time.process_time).values())])


def cost(client: Client, calls: int) -> np.ndarray:
    """To the scheduler and to the workers, until the tasks are forgotten."""

    def increment(number: int) -> int:  # a user's function, which is sent by value
        return number + 1

    before = _cpu_seconds(client)
    futures = [client.submit(increment, number, pure=False) for number in range(calls)]
    assert client.gather(futures) == list(range(1, calls + 1))
    del futures
    while client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)):
        time.sleep(0.05)
    return _cpu_seconds(client) - before


def run(calls: int, rounds: int) -> int:
    costs: dict[bool, list[np.ndarray]] = {False: [], True: []}
    options = {"n_workers": 2, "threads_per_worker": 1, "silence_logs": logging.CRITICAL}
    with (
        SubprocessCluster(HOST, dashboard_address=f"{HOST}:0", **options) as cluster,
        Client(cluster) as client,
    ):
        client.wait_for_workers(2)
        for protected in [False, True, True, False] * rounds:
            (dask_ccam.install if protected else dask_ccam.uninstall)(client)
            with dask_ccam.protect() if protected else contextlib.nullcontext():
                cost(client, calls // 20 + 1)
                costs[protected].append(cost(client, calls))
    plain, ours = np.median(costs[False], axis=0), np.median(costs[True], axis=0)
    for name, without, under in zip(("scheduler", "workers"), plain, ours):
        print(f"{name}: {under:.2f} s against {without:.2f} s")
    print(f"{calls:,} calls: {ours.sum() / plain.sum():.2f} times the CPU time under protect()")
    return int(ours.sum() >= LIMIT * plain.sum())
