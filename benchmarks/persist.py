"""The time and memory of `persist` beside `client.replicate`, and the speed of its coder.

The chunks are scattered over eight worker processes, with `redundancy=2` against `replicate(n=3)`, which
survive the same losses. Memory is all that the workers hold afterwards, over the data's size.
Exits 1 if a target is missed.
"""

from __future__ import annotations

import statistics
import time

import numpy as np
from distributed import Client

import dask_ccam
from benchmarks.harness.local import local_cluster
from benchmarks.harness.options import count, parser_for
from benchmarks.harness.timing import seconds
from dask_ccam._codes.bytewise import encode_shard

REDUNDANCY = 2
MOST_MEMORY = 1.45
LEAST_SPEED = 3e9
MOST_GROWTH = 1.2  # of the time and memory for a chunk, at ten times the chunks


def coder_speed() -> float:
    """Input bytes a second, for both parities of eight shards of 1 MiB."""
    shards = list(np.random.default_rng(0).integers(0, 256, (8, 2**20), np.uint8))

    def encode() -> None:
        for parity in range(REDUNDANCY):
            encode_shard(shards, len(shards) + parity)

    end = time.monotonic() + 5  # NumPy stands in while the kernel compiles
    while time.monotonic() < end:
        encode()
    return 8 * 2**20 / statistics.median(seconds(encode) for _ in range(101))


def keep(client: Client, coded: bool, chunks: int, nbytes: int) -> tuple[float, float]:
    """Seconds, and the memory over the data's size."""
    scheduler = client.cluster.scheduler
    while scheduler.tasks:
        time.sleep(0.05)
    futures = client.scatter(list(np.random.default_rng(0).random((chunks, nbytes // 8))), hash=False)
    if coded:
        elapsed = seconds(lambda: dask_ccam.persist(futures, redundancy=REDUNDANCY))
    else:
        elapsed = seconds(client.replicate, futures, REDUNDANCY + 1)
    time.sleep(0.5)  # for the copies that coding has read to be dropped
    return elapsed, sum(ws.nbytes for ws in list(dict.values(scheduler.workers))) / (chunks * nbytes)


def main() -> int:
    parser = parser_for(__doc__)
    parser.add_argument("--chunks", type=count, default=24, help="of the first row; the second has ten times")
    parser.add_argument("--megabytes", type=count, default=4, help="of a chunk")
    parser.add_argument("--runs", type=count, default=3)
    args = parser.parse_args()

    print(f"The coder takes {(speed := coder_speed()) / 1e9:.1f} GB/s of input on one thread.\n")
    print("| Chunks | `persist`, seconds | `replicate` | Ratio | `persist`, memory | `replicate` |")
    print("|---|---|---|---|---|---|")
    met, rows, nbytes = speed >= LEAST_SPEED, [], args.megabytes * 10**6
    with local_cluster(8, memory_limit=0) as client:
        client.amm.stop()  # it would drop the replicas
        for _ in range(3):
            keep(client, True, args.chunks, nbytes)
        for chunks in (args.chunks, 10 * args.chunks):
            runs = [
                [keep(client, coded, chunks, nbytes) for coded in (True, False)] for _ in range(args.runs)
            ]
            (ours, memory), (theirs, copies) = np.median(runs, axis=0)
            print(f"| {chunks} |", *(f"{x:.2f} |" for x in (ours, theirs, ours / theirs, memory, copies)))
            met &= ours <= theirs and memory <= MOST_MEMORY
            rows.append((ours / chunks, memory))
    return int(not met or max(np.divide(rows[1], rows[0])) > MOST_GROWTH)
