"""Check that a long iteration neither slows down nor fills memory.

Steps alternate between `A @ x` and `map_reduce`. The scheduler and the workers have processes of their
own. It exits 1 if the last fifth of the run is over 1.2 times as slow as the second, or if a process has
grown by over 5% in between.
"""

import logging
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
from distributed import Client

import dask_ccam

ROUNDS = 5


@contextmanager
def process(*command):
    running = subprocess.Popen([sys.executable, "-m", "dask", *command], stderr=subprocess.DEVNULL)
    try:
        yield psutil.Process(running.pid)
    finally:
        running.kill()
        running.wait()


def run(workers: int, steps: int) -> bool:
    pairs = max(1, steps // ROUNDS // 2)  # of steps, in each round
    logging.disable(logging.WARNING)
    with ExitStack() as stack:
        file = str(Path(stack.enter_context(TemporaryDirectory()), "scheduler.json"))
        shared = "--scheduler-file", file, "--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"
        scheduler = stack.enter_context(process("scheduler", "--port", "0", "--no-dashboard", *shared))
        worker = "worker", "--nthreads", "1", "--no-nanny", "--no-dashboard", *shared
        started = [stack.enter_context(process(*worker)) for _ in range(workers)]
        client = stack.enter_context(Client(scheduler_file=file))
        client.wait_for_workers(workers)

        rng = np.random.default_rng(0)
        a = rng.random((2000, 500))
        coded, parts = dask_ccam.encode(a, redundancy=1), dask_ccam.replicate(a, redundancy=1)
        rows = []
        print("steps  ms a step  MiB: scheduler  largest worker  client")
        for done in range(1, ROUNDS + 1):
            times = []
            for _ in range(pairs):
                x, start = rng.random(500), time.perf_counter()
                product = (coded @ x).compute()
                total = dask_ccam.map_reduce(lambda a, x: (a @ x).sum(), parts, args=(x,)).compute()
                times.append((time.perf_counter() - start) / 2)
                np.testing.assert_allclose(product.sum(), total)
            groups = [scheduler], started, [psutil.Process()]
            sizes = [max(p.memory_info().rss for p in group) / 2**20 for group in groups]
            rows.append([1000 * statistics.median(times), *sizes])
            print(
                f"{2 * done * pairs:5}" + "{:11.1f}{:16.1f}{:16.1f}{:8.1f}".format(*rows[-1]),
                flush=True,
            )
    growth = np.divide(rows[-1], rows[1])
    print("last fifth against the second: time {:.2f}, memory {:.3f} {:.3f} {:.3f}".format(*growth))
    return bool(growth[0] > 1.2 or growth[1:].max() > 1.05)
