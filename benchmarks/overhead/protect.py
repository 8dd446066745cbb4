"""What `protect()` costs when all is well.

Times a graph of trivial tasks with and without it, in turns. Then measures the CPU time that second copies
add to tasks of very different lengths which compute, sleep or hold the GIL.
"""

from __future__ import annotations

import contextlib
import ctypes
import statistics
import time

import numpy as np
from distributed import Client

import dask_ccam
from benchmarks.harness.local import local_cluster
from benchmarks.overhead.plugin import unrelated_graph

SLOWDOWN_LIMIT = 1.1
COPIES_LIMIT = 0.02


def compute(seconds: float) -> float:
    values, end = np.random.default_rng().random(100_000), time.thread_time() + seconds
    while time.thread_time() < end:
        np.sort(values)
    return seconds


def sleep(seconds: float) -> float:
    time.sleep(seconds)
    return seconds


def hold_the_gil(seconds: float) -> float:
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))
    return seconds


def slowdown(client: Client, tasks: int, rounds: int) -> float:
    unrelated_graph(client, tasks // 20 + 2)
    times: dict[bool, list[float]] = {False: [], True: []}
    for protected in [False, True, True, False] * rounds:
        (dask_ccam.install if protected else dask_ccam.uninstall)(client)
        with dask_ccam.protect() if protected else contextlib.nullcontext():
            times[protected].append(seconds := unrelated_graph(client, tasks))
        print(f"  {'protected' if protected else 'plain':9} {seconds:.2f} s", flush=True)
    return statistics.median(times[True]) / statistics.median(times[False])


def share_of_copies(client: Client, func: object) -> float:
    before = dask_ccam.report(client).to_dict()
    lengths = np.random.default_rng(0).lognormal(np.log(0.15), 0.8, 60)
    with dask_ccam.protect():
        client.gather(client.map(func, lengths.tolist()))
    after = dask_ccam.report(client).to_dict()
    redundant, useful = (after[name] - before[name] for name in ("redundant_seconds", "useful_seconds"))
    return redundant / useful


def run(tasks: int, rounds: int) -> int:
    with local_cluster(2) as client:
        ratio = slowdown(client, tasks, rounds)
    print(f"{tasks:,} trivial tasks: {ratio:.3f} times as long under protect()", flush=True)
    with local_cluster(4) as client:
        shares = {func.__name__: share_of_copies(client, func) for func in (compute, sleep, hold_the_gil)}
    for name, share in shares.items():
        print(f"{name}: second copies add {share:.1%} to the threads' time")
    return int(ratio >= SLOWDOWN_LIMIT or max(shares.values()) >= COPIES_LIMIT)
