"""What it costs to classify a task on the scheduler, and to gate, hash and confine it on a worker."""

from __future__ import annotations

import argparse
import time
import timeit
from collections.abc import Callable

import cloudpickle
import dask
import dask.array as da
import numpy as np

import dask_ccam
from dask_ccam._compat.task_spec import Task, TaskRef
from dask_ccam._effects import gate
from dask_ccam._effects.identity import classify
from dask_ccam._worker.confined import child, parent
from dask_ccam._worker.fingerprint import fingerprint

WATCH_LIMIT = 50  # microseconds


def microseconds(job: Callable[[], object], calls: int) -> float:
    def once() -> float:
        started = time.thread_time()
        for _ in range(calls):
            job()
        return (time.thread_time() - started) / calls * 1e6

    return min(once() for _ in range(5))


def step(block: np.ndarray, scale: float = 1) -> np.ndarray:
    return block * scale


def read_a_file() -> bytes:
    with open(__file__, "rb") as file:
        return file.read(1)


def tasks_of(array: da.Array) -> list[Task]:
    graph = cloudpickle.loads(cloudpickle.dumps(dict(dask.optimize(array)[0].dask)))
    return [task for task in graph.values() if isinstance(task, Task)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=20_000, help="per measurement")
    calls = parser.parse_args().calls

    block, x = np.ones(8), da.ones((16, 16), chunks=4)
    jobs = {"arithmetic": lambda: step(block), "reading a file": read_a_file}
    plain = {name: microseconds(job, calls) for name, job in jobs.items()}
    gate.install()
    print(f"{'Gating':34} {'plain':>8} {'gated':>8} {'added':>8}  (microseconds)")
    added = []
    for name, job in jobs.items():
        watched = microseconds(lambda job=job: gate.call(job, before_effect=print), calls)
        added.append(watched - plain[name])
        print(f"{name:34} {plain[name]:8.1f} {watched:8.1f} {added[-1]:8.1f}")

    graphs = {
        "a library's function": [Task("y", np.add, TaskRef("x"), 1)],
        "a user's function": [Task("y", step, TaskRef("x"))],
        "a user's function with a keyword": [Task("y", step, TaskRef("x"), scale=2)],
        "four fused library functions": tasks_of(np.sin(x + 1) * 2),
        "four fused, one of them a user's": tasks_of((x + 1).map_blocks(step) * 2),
        "a tree reduction": tasks_of(x.mean(split_every=2)),
        "the tasks of a coded product": tasks_of(dask_ccam.matmul(x, x + 1, redundancy=1)),
    }
    print(f"\n{'Classifying':34} {'a task':>8}")
    for name, tasks in graphs.items():
        batch = tasks * max(100 // len(tasks), 1)
        each = microseconds(lambda batch=batch: list(map(classify, batch)), calls // len(batch) + 1)
        print(f"{name:34} {each / len(batch):8.1f}")

    large = np.random.default_rng(0).random(10**7)
    ratio = microseconds(lambda: fingerprint(large), 3) / microseconds(large.copy, 3)
    print(f"\nA digest of 80 MB takes {ratio:.2f} of a copy's time")
    runs = timeit.repeat(lambda: parent.run(child.Job(lambda: step(block))), number=1, repeat=10)
    print(f"A confined run takes {1000 * min(runs):.0f} ms more than a plain one")
    return int(max(added) > WATCH_LIMIT)
