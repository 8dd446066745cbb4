"""What one paced worker can do, which sizes the blocks and sets the simulator up."""

from __future__ import annotations

import statistics
import time
from functools import partial

import numpy as np
from distributed import Worker, wait

import dask_ccam
from benchmarks.harness.link import LinkedCluster
from benchmarks.harness.timing import seconds as timed
from benchmarks.strategies.job import (
    COLUMNS,
    ROWS,
    WORKERS,
    Blocks,
    Multiply,
    place_chunks,
    report,
    run_job,
    workers,
)
from dask_ccam._codes.blocks import parity
from dask_ccam._codes.scheme import Scheme
from dask_ccam._kernels import panel_product, warm
from dask_ccam._kernels.sweep import load_kernel

FREEZE_AT = 0.7  # of a block's time, from the moment that the blocks are sent out


def load_kernels() -> None:
    """On a paced worker, compiling in the background would take the time of several jobs."""
    warm()
    load_kernel()


def time_kernels(blocks: Blocks) -> dict[str, float]:
    load = timed(blocks.chunk, 0)
    chunks = [blocks.chunk(index) for index in range(ROWS + COLUMNS)]
    lefts, rights, dtype = chunks[:ROWS], chunks[ROWS:], np.dtype(blocks.dtype)
    sides = (blocks.side,) * ROWS, (blocks.side,) * COLUMNS
    scheme = Scheme("rkrp", *sides, 1, dtype, blocks.inner, (False, False))
    coded = timed(parity, scheme, scheme.k, lefts, rights)
    encoding = max(coded - timed(panel_product, lefts[:1], rights[:1], dtype), 0.05 * coded)
    return {"load_seconds": load, "combine_rate": sum(chunk.nbytes for chunk in chunks) / encoding}


def _last_transfer_seconds(dask_worker: Worker) -> float:
    return dask_worker.transfer_incoming_log[-1]["duration"]


def _time_transfers(cluster: LinkedCluster, blocks: Blocks) -> dict[str, float]:
    sender, *receivers = (index for index in range(WORKERS) if index != cluster.linked)
    chunk = place_chunks(cluster, blocks, [sender])[0]

    addresses = [workers(cluster)[index].address for index in receivers]
    cpu = cluster.cpu_seconds(sender)
    for address in addresses:
        wait(cluster.client.submit(len, chunk, workers=[address], pure=False))
    sending = (cluster.cpu_seconds(sender) - cpu) / cluster.share / len(receivers)
    chunk.release()
    seconds = statistics.median(cluster.client.run(_last_transfer_seconds, workers=addresses).values())
    return {"bandwidth": blocks.nbytes(blocks.inner) / seconds, "sending_load": min(1.0, sending / seconds)}


def _run_nothing(cluster: LinkedCluster, address: str) -> None:
    wait(cluster.client.submit(int, workers=[address], pure=False))


def _time_calm_jobs(cluster: LinkedCluster, blocks: Blocks, multiply: Multiply) -> dict[str, float]:
    start = time.time()
    calm = [run_job(cluster, blocks, multiply, "calm", seed, 0, 60).seconds for seed in range(3)]
    spans = [
        span for span in report(cluster)["timeline"] if span["kind"] == "plain" and span["start"] > start
    ]
    seconds = [span["stop"] - span["start"] for span in spans]
    # The shifted exponential with the same mean and deviation.
    tail = min(statistics.stdev(seconds), statistics.mean(seconds) / 2)
    shift = statistics.mean(seconds) - tail
    return {"block_seconds": shift, "jitter": tail / shift, "calm_seconds": statistics.median(calm)}


def fit(cluster: LinkedCluster, blocks: Blocks) -> Blocks:
    """Size the blocks to this machine, so that they stand in the same ratio to the faults on any."""
    calm = _time_calm_jobs(cluster, blocks, partial(dask_ccam.matmul, redundancy=0))
    return blocks.scaled(blocks.seconds / (calm["block_seconds"] * (1 + calm["jitter"])))


def measure_machine(cluster: LinkedCluster, blocks: Blocks) -> dict[str, float]:
    """What the simulator needs to know of one worker, and the time of a calm job."""
    cluster.pace()
    timings = cluster.client.gather(
        [
            cluster.client.submit(time_kernels, blocks, workers=[ws.address], pure=False)
            for ws in workers(cluster)[: ROWS * COLUMNS]
        ]
    )
    machine = {name: statistics.median(timing[name] for timing in timings) for name in timings[0]}
    machine |= _time_transfers(cluster, blocks)
    machine["latency"] = statistics.median(
        timed(_run_nothing, cluster, ws.address) for ws in workers(cluster)
    )
    cluster.thaw()
    empty, multiply = Blocks(8, 8, blocks.dtype), partial(dask_ccam.matmul, redundancy=0)
    overheads = [run_job(cluster, empty, multiply, "calm", seed, 0, 60).seconds for seed in range(3)]
    sizes = {"chunk_bytes": blocks.nbytes(blocks.inner), "block_bytes": blocks.nbytes(blocks.side)}
    overhead = max(0.0, statistics.median(overheads) - machine["latency"])
    machine |= sizes | {"overhead": overhead} | _time_calm_jobs(cluster, blocks, multiply)
    return machine | {"onset": FREEZE_AT * machine["block_seconds"]}
