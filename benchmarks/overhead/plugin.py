"""What the plugin costs when all is well.

Times an unrelated graph with and without the plugin, in turns, then counts the rescues in calm products
and the parities of a calm product of 200 groups.
"""

from __future__ import annotations

import gc
import statistics
import time
import uuid

import dask.array as da
import numpy as np
from distributed import Client

import dask_ccam
from benchmarks.harness.local import local_cluster

TURNS = (False, True, True, False) * 3  # whether the plugin is installed; this order cancels a steady drift
SLOWDOWN_LIMIT = 1.05
PARITY_LIMIT = 10  # 5% of one parity for each group


def unrelated_graph(client: Client, tasks: int) -> float:
    """Tasks that do next to nothing, so that the time is the scheduler's."""
    leaves = da.ones(tasks * 19 // 20, chunks=1, name=f"leaf-{uuid.uuid4().hex}")
    graph = da.reduction(leaves, np.sum, np.sum, dtype=float, split_every=20)
    while client.cluster.scheduler.tasks:
        time.sleep(0.05)
    gc.collect()
    start = time.perf_counter()
    graph.compute()
    return time.perf_counter() - start


def slowdown(client: Client, tasks: int) -> float:
    unrelated_graph(client, tasks // 20 + 2)
    times: dict[bool, list[float]] = {False: [], True: []}
    for installed in TURNS:
        (dask_ccam.install if installed else dask_ccam.uninstall)(client)
        times[installed].append(seconds := unrelated_graph(client, tasks))
        print(f"  {'with' if installed else 'without':7} the plugin: {seconds:.2f} s", flush=True)
    return statistics.median(times[True]) / statistics.median(times[False])


def count(client: Client, total: str, shapes: list[tuple[int, int]], chunks: int) -> int:
    """How much one of the report's totals grows over a product for each outer and inner length."""
    rng = da.random.default_rng(0)
    dask_ccam.install(client)
    before = dask_ccam.report(client).to_dict()[total]
    for outer, inner in shapes:
        a, b = rng.random((outer, inner), chunks=chunks), rng.random((inner, outer), chunks=chunks)
        dask_ccam.matmul(a, b).sum().compute()
    return dask_ccam.report(client).to_dict()[total] - before


def run(tasks: int, products: int) -> int:
    with local_cluster(2) as client:
        ratio = slowdown(client, tasks)
    print(f"unrelated graph: {ratio:.3f} times as long with the plugin", flush=True)
    with local_cluster(4) as client:
        rescued = count(client, "rescued_tasks", [(2400, 2400)] * products, chunks=800)
        print(f"{products} calm products: {rescued} tasks rescued")
        for event in dask_ccam.report(client).to_dict()["events"]:
            print(f"  {event['worker']}: {event['message']}")
        parities = count(client, "parity_blocks", [(8000, 200)], chunks=200)
        print(f"200 groups under auto: {parities} parities run")
    return int(ratio >= SLOWDOWN_LIMIT or rescued > 0 or parities >= PARITY_LIMIT)
