"""What the plugin costs when all is well.

    python benchmarks/plugin_overhead.py

Times an unrelated graph of 20,000 tasks with and without the plugin, in turns, then counts the rescues
in 20 calm products and the parities of a calm product of 200 groups.
"""

from __future__ import annotations

import gc
import logging
import statistics
import time
import uuid

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import dask_ccam

TASKS = 20_000
ROUNDS = 4


def unrelated_graph(tasks: int = TASKS) -> float:
    """Tasks that do next to nothing, so that the time is the scheduler's."""
    leaves = da.ones(tasks * 19 // 20, chunks=1, name=f"leaf-{uuid.uuid4().hex}")
    graph = da.reduction(leaves, np.sum, np.sum, dtype=float, split_every=20)
    gc.collect()
    start = time.perf_counter()
    graph.compute()
    return time.perf_counter() - start


def main() -> None:
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.ERROR}
    with LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster, Client(cluster) as client:
        unrelated_graph(1000)
        times: dict[bool, list[float]] = {False: [], True: []}
        for installed in [False, True, True, False] * (ROUNDS // 2):
            (dask_ccam.install if installed else dask_ccam.uninstall)(client)
            times[installed].append(unrelated_graph())
        plain, plugged = (statistics.median(times[installed]) for installed in (False, True))
        print(
            f"unrelated graph: {plain:.2f} s plain, {plugged:.2f} s with the plugin, {plugged / plain:.3f}x"
        )

        cluster.scale(4)
        client.wait_for_workers(4)
        dask_ccam.install(client)
        rng = da.random.default_rng(0)
        for _ in range(20):
            a, b = (rng.random((2400, 2400), chunks=800) for _ in range(2))
            dask_ccam.matmul(a, b).sum().compute()
        before = dask_ccam.report(client).to_dict()
        print(f"20 calm products: {before['rescued_tasks']} tasks rescued")
        a, b = rng.random((8000, 200), chunks=200), rng.random((200, 8000), chunks=200)
        dask_ccam.matmul(a, b).sum().compute()
        parities = dask_ccam.report(client).to_dict()["parity_blocks"] - before["parity_blocks"]
        print(f"200 groups under auto: {parities} parities run")


if __name__ == "__main__":
    main()
