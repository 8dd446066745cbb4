"""The coded rechunk against Dask's two methods, from rows to columns on paced workers.

    python -m benchmarks rechunk                      # every weather
    python -m benchmarks rechunk -w calm --runs 1     # bytes and CPU time, which a busy machine also gives

The rows are scattered, so nothing can recompute them, and each new chunk is multiplied by a vector to check
it. `persist` is not timed. Bytes are all that the workers write to each other and to the scheduler. Dask's
methods run only when all is well, since they fail when a worker dies and wait while one is frozen.
"""

import math
import statistics
import time
from collections import defaultdict
from functools import partial

import dask.array as da
import numpy as np
from distributed.comm.tcp import TCP

import dask_ccam
from benchmarks.harness.options import count, one_of, parser_for
from benchmarks.harness.paced import PacedCluster
from benchmarks.storm.measure import GIVE_UP, timed
from benchmarks.storm.weather import WEATHERS, faults
from benchmarks.storm.workload import Job

TARGETS = {"calm": 1.1, "slow": 1.5, "freeze": 1.5, "kill": 1.5}  # over the calm time of Dask's faster method
MOST_BYTES = 1.05  # over those of Dask's thriftier method
PLAIN = ("tasks", "p2p")


def usage():
    """The bytes that this process has sent since it was first asked, and its CPU time."""
    if not hasattr(TCP, "sent"):
        TCP.sent, write = 0, TCP.write

        async def counting(comm, *args, **kwargs):
            nbytes = await write(comm, *args, **kwargs)
            TCP.sent += nbytes
            return nbytes

        TCP.write = counting
    return TCP.sent, time.process_time()


def weigh(block):
    return np.arange(len(block), dtype=float)[None] @ block


class Shuffle:
    """One matrix, and what each calm run on it has cost."""

    def __init__(self, cluster, size, chunks, redundancy):
        self.cluster, self.redundancy = cluster, redundancy
        self.values = np.random.default_rng(0).random((size, size))
        self.step = -(-size // chunks)
        self.costs = defaultdict(list)

    def run(self, method, events=()):
        return timed(self.cluster, partial(self._job, method), list(events))

    def run_calm(self, method):
        return timed(self.cluster, partial(self._job, method, metered=True), [])

    def _job(self, method, metered=False):
        client, parts = self.cluster.client, np.split(self.values, range(0, len(self.values), self.step)[1:])
        futures = client.scatter(parts, hash=False, direct=True)
        rows = da.concatenate([da.from_delayed(f, part.shape, float) for f, part in zip(futures, parts)])
        if method in PLAIN:
            rows = rows.persist()
            rows[:, 0].compute()
            rechunk = partial(da.rechunk, method=method)
        else:
            rows, rechunk = dask_ccam.persist(rows, redundancy=self.redundancy), dask_ccam.rechunk
        del futures

        def meters():
            return np.array([*np.sum(list(client.run(usage).values()), axis=0), time.process_time()])

        before = meters() if metered else None

        def run():
            columns = rechunk(rows, (-1, self.step))
            answer = columns.map_blocks(weigh, chunks=(1, columns.chunks[1]), dtype=float).compute()
            if metered:
                self.costs[method].append(meters() - before)
            return answer

        return Job(run, weigh(self.values))


def main():
    parser = parser_for(__doc__)
    parser.add_argument("-w", "--weather", type=one_of(WEATHERS), nargs="+", default=list(TARGETS))
    parser.add_argument("--size", type=count, default=8000, help="of the square matrix")
    parser.add_argument("--chunks", type=count, default=24, help="before and after")
    parser.add_argument("--workers", type=count, default=8)
    parser.add_argument("--redundancy", type=count, default=1)
    parser.add_argument("--runs", type=count, default=3)
    args = parser.parse_args()

    rng, methods = np.random.default_rng(0), (*PLAIN, "coded")
    with PacedCluster(args.workers) as cluster:
        warm_up = Shuffle(cluster, min(args.size, 800), args.workers, args.redundancy)
        for method in methods:
            warm_up.run(method)
        shuffle = Shuffle(cluster, args.size, args.chunks, args.redundancy)
        rounds = [[shuffle.run_calm(method) for method in methods] for _ in range(args.runs)]
        if np.isnan(rounds).any():
            return "a run failed on a calm cluster"
        times = dict(zip(methods, zip(*rounds)))
        calm = min(statistics.median(times[method]) for method in PLAIN)

        print("| Method | Seconds | MB sent | Workers' CPU seconds | Scheduler's and client's |")
        print("|---|---|---|---|---|")
        sent = {}
        for method in methods:
            sent[method], workers, own = np.median(shuffle.costs[method], axis=0)
            seconds = statistics.median(times[method])
            print(f"| {method} | {seconds:.2f} | {sent[method] / 1e6:.0f} | {workers:.2f} | {own:.2f} |")
        excess = sent["coded"] / min(sent[method] for method in PLAIN)
        print(f"\nBytes, over Dask's fewest: {excess:.3f} (the target is under {MOST_BYTES})\n")
        met = excess < MOST_BYTES

        print("| Weather | Coded, over Dask's calm time | Worst run | Target |\n|---|---|---|---|")
        for weather in args.weather:
            draws = (faults(cluster, weather, calm, GIVE_UP * calm, rng) for _ in range(args.runs))
            runs = times["coded"] if weather == "calm" else [shuffle.run("coded", each) for each in draws]
            ratios = [math.inf if math.isnan(seconds) else seconds / calm for seconds in runs]
            median, target = statistics.median(ratios), TARGETS.get(weather)
            print(f"| {WEATHERS[weather]} | {median:.2f} | {max(ratios):.2f} | {target or ''} |", flush=True)
            met &= max(ratios) < math.inf and median <= (target or math.inf)
    return int(not met)
