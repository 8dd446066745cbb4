"""Spark as a rival: executors in processes of their own under the pacer, and its form of two workloads.

Wherever Spark can do without work that Dask is given, it does. Its tasks make their own inputs in `wave`, so
nothing is shuffled, and its cached blocks in `steps` have two replicas and can be recomputed.
"""

from __future__ import annotations

import contextlib
import itertools
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import psutil

from benchmarks.harness import spark
from benchmarks.harness.pacer import PacedWorkers
from benchmarks.storm.workload import Draw, Job

if TYPE_CHECKING:
    from pyspark import SparkContext


class PacedSpark(PacedWorkers):
    """`with PacedSpark() as cluster:` gives `cluster.context`. A worker is a JVM and its Python processes."""

    def _start(self, stack: contextlib.ExitStack) -> None:
        self.context = spark.start(stack, self.size, 1, {})
        self._driver = spark.driver(self.context)
        self._executors: list[int | None] = [None] * self.size
        self._daemons: dict[int, list[int]] = {}

    def _processes(self) -> list[list[int]]:
        """A JVM has so many threads to ask for children that it is asked only while one is missing."""
        self._executors = [pid if pid and psutil.pid_exists(pid) else None for pid in self._executors]
        if None in self._executors:
            new = filter(spark.is_executor, set(_children(self._driver)) - set(self._executors))
            self._executors = [pid or next(new, None) for pid in self._executors]
        return [self._family(pid) if pid else [] for pid in self._executors]

    def _family(self, executor: int) -> list[int]:
        """The JVM, its Python daemon, and the processes that the daemon forks for tasks."""
        daemons = list(filter(psutil.pid_exists, self._daemons.get(executor, ()))) or _children(executor)
        self._daemons[executor] = daemons
        return [executor, *daemons, *(pid for daemon in daemons for pid in _children(daemon))]

    def _settled(self) -> bool:
        running = spark.running_tasks(self.context)
        return len(running) == self.size + 1 and not any(running.values())

    def busy(self) -> list[int]:
        ports = {port for port, tasks in spark.running_tasks(self.context).items() if tasks}
        busy = [worker for worker, pid in enumerate(self._executors) if pid and ports & _ports(pid)]
        return busy or list(range(self.size))


def _children(pid: int) -> list[int]:
    """Without psutil's walk over every process of the machine, which is too dear for each look."""
    found = []
    with contextlib.suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(OSError):
                found += map(int, (thread / "children").read_text().split())
    return found


def _ports(pid: int) -> set[int]:
    with contextlib.suppress(psutil.Error):
        return {connection.laddr.port for connection in psutil.Process(pid).net_connections("tcp")}
    return set()


def wave(context: SparkContext, draw: Draw) -> Job:
    seed, side, inner = draw.seed, draw(1500), draw(2000)
    weights = np.linspace(1, 2, 3 * side).reshape(3, side, 1)

    def left(row: int) -> np.ndarray:
        return np.random.default_rng([seed, 0, row]).random((side, inner))

    def right(column: int) -> np.ndarray:
        return np.random.default_rng([seed, 1, column]).random((inner, side))

    def block(place: tuple[int, int]) -> np.ndarray:
        row, column = place
        return (left(row) @ right(column) * weights[row]).sum(axis=0)

    def run() -> np.ndarray:
        sums = context.parallelize(list(itertools.product(range(3), range(2))), 6).map(block).collect()
        return np.reshape(sums, (3, 2 * side)).sum(axis=0)

    summed = sum((left(row) * weights[row]).sum(axis=0) for row in range(3))
    return Job(run, np.concatenate([summed @ right(column) for column in range(2)]))


def steps(context: SparkContext, draw: Draw) -> Job:
    from pyspark import StorageLevel

    seed, shape = draw.seed, (draw(2100), draw(3000))
    xs = np.random.default_rng(seed).random((12, shape[1], 32))

    def block(row: int) -> np.ndarray:
        return np.random.default_rng([seed, 1, row]).random(shape)

    blocks = context.parallelize(range(8), 8).map(block).persist(StorageLevel.MEMORY_ONLY_2)
    blocks.count()

    def run() -> np.ndarray:
        answer = np.stack([np.concatenate(blocks.map(lambda a, x=x: a @ x).collect()) for x in xs])
        blocks.unpersist()
        return answer

    return Job(run, np.concatenate([block(row) @ xs for row in range(8)], axis=1))
