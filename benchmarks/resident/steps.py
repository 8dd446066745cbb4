"""One step on resident data beside plain Dask, NumPy and SciPy, on four workers.

CPU time is summed over all processes. A figure is the median of the ratios of its pairs.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain

import dask.array as da
import numpy as np
import psutil
import scipy.sparse
from distributed import Client, wait
from threadpoolctl import threadpool_limits

import dask_ccam
from benchmarks.harness.local import local_cluster, worker_pids
from benchmarks.harness.timing import seconds

WORKERS = 4
TURN = 0.7  # seconds for which one side runs; the kernel counts CPU time in steps of 10 ms

Timer = Callable[[], float]  # the seconds of one call
Row = tuple[str, Timer, str, Timer, float]  # ours, its peer, and the most that their ratio may be


def _per_call(job: Callable[[], object], clock: Callable[[], float] = time.perf_counter) -> Timer:
    def measure() -> float:
        start, end, calls = clock(), time.perf_counter() + TURN, 0
        while time.perf_counter() < end:
            job()
            calls += 1
        return (clock() - start) / calls

    return measure


def _persisted(a: np.ndarray) -> da.Array:
    """As random as `a`, in a chunk for each worker."""
    wait(array := da.random.default_rng(0).random(a.shape, chunks=(len(a) // WORKERS, -1)).persist())
    return array


def _checked(a: np.ndarray, x: np.ndarray) -> Callable[[], object]:
    coded = dask_ccam.encode(a, redundancy=1)
    np.testing.assert_allclose(coded.matvec(x), a @ x)
    return partial(coded.matvec, x)


def _rows(client: Client) -> Iterator[Row]:
    rng, workers = np.random.default_rng(0), list(map(psutil.Process, worker_pids(client)))

    def cpu() -> float:
        return time.process_time() + sum(sum(worker.cpu_times()[:2]) for worker in workers)

    a, x = rng.random((2000, 500)), rng.random(500)
    plain, ours = _persisted(a), _per_call(_checked(a, x))
    theirs = _per_call(lambda: (plain @ x).compute())
    yield "`matvec`, 2000 x 500", ours, "plain Dask", theirs, 0.1

    def with_one_frozen() -> float:
        with dask_ccam.testing.freeze(client, 0):
            return ours()

    yield "The same with a worker frozen", with_one_frozen, "plain Dask, calm", theirs, 0.1

    a, x = rng.random((5000, 2500)), rng.random(2500)
    numpy = _per_call(partial(np.matmul, a, x), time.thread_time)
    yield "`matvec`, 100 MB: CPU time", _per_call(_checked(a, x), cpu), "NumPy", numpy, 2
    plain, encode = _persisted(a), partial(dask_ccam.encode, redundancy=1)
    theirs = _per_call(lambda: (plain @ x).compute())
    yield "`encode` of that, from the client", partial(seconds, encode, a), "a plain Dask step", theirs, 10
    yield "From the workers", partial(seconds, encode, plain), "a plain Dask step", theirs, 10

    size, entries = 200_000, 2_000_000
    links = scipy.sparse.csr_array((rng.random(entries), rng.integers(0, size, (2, entries))), (size, size))
    x = rng.random(size)
    peer = _per_call(lambda: links @ x, time.thread_time)
    yield (
        "`matvec`, sparse, 2 million entries: CPU time",
        _per_call(_checked(links, x), cpu),
        "SciPy",
        peer,
        3,
    )


def _small_chunks(client: Client) -> Row:
    def timer(persist: Callable[[da.Array], object]) -> Timer:
        def measure() -> float:
            before = len(client.cluster.scheduler.tasks)
            elapsed = seconds(persist, da.random.default_rng().random((2500, 1000), chunks=(1, -1)))
            while len(client.cluster.scheduler.tasks) > before:
                time.sleep(0.05)
            return elapsed

        return measure

    ours, theirs = timer(partial(dask_ccam.persist, redundancy=1)), timer(lambda x: wait(x.persist()))
    return "`persist`, 2,500 chunks of 8 kB", ours, "plain `persist`", theirs, 1.5


def run(pairs: int) -> bool:
    missed = False
    print("| Work | `dask_ccam` | Peer | Ratio |\n|---|---|---|---|")
    with local_cluster(WORKERS) as client, threadpool_limits(1):
        for work, ours, peer, theirs, limit in chain(_rows(client), [_small_chunks(client)]):
            ours(), theirs()
            times = np.array([(ours(), theirs()) for _ in range(pairs)])
            ratio, (mine, other) = (
                statistics.median(times[:, 0] / times[:, 1]),
                1000 * np.median(times, axis=0),
            )
            print(f"| {work} | {mine:.1f} ms | {peer}, {other:.1f} ms | {ratio:.2f} |", flush=True)
            missed |= bool(ratio > limit)
    return missed
