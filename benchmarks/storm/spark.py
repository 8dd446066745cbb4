"""Spark as a rival: executors in processes of their own under the pacer, and its form of two workloads.

Wherever Spark can do without work that Dask is given, it does. Its tasks make their own inputs in `wave`, so
nothing is shuffled, and its cached blocks in `steps` have two replicas and can be recomputed.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING
from unittest import mock

import numpy as np
import psutil

from benchmarks.harness.paced import HOST
from benchmarks.harness.pacer import PacedWorkers
from benchmarks.storm.workload import Draw, Job

if TYPE_CHECKING:
    from pyspark import SparkContext

EXECUTOR_MIB = 1024
EXECUTOR = "org.apache.spark.executor.CoarseGrainedExecutorBackend"
SETTINGS = {
    "spark.speculation": "true",
    "spark.speculation.interval": "50ms",
    "spark.speculation.quantile": "0.5",
    "spark.speculation.multiplier": "1.5",
    "spark.speculation.efficiency.enabled": "false",  # it judges by records read, and a task here has one
    "spark.locality.wait": "500ms",
    "spark.executor.memory": f"{EXECUTOR_MIB}m",
    "spark.executor.extraJavaOptions": "-XX:+UseSerialGC",
    "spark.deploy.maxExecutorRetries": "-1",
    "spark.driver.host": HOST,
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.log.level": "OFF",
}


class PacedSpark(PacedWorkers):
    """`with PacedSpark() as cluster:` gives `cluster.context`. A worker is a JVM and its Python processes."""

    def _start(self, stack: contextlib.ExitStack) -> None:
        import pyspark

        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        # Executors keep their files in SPARK_HOME/work, which is not to be inside the installed package.
        for name in "bin", "jars", "python":
            os.symlink(os.path.join(pyspark.__path__[0], name), os.path.join(scratch, name))
        environment = {
            "SPARK_HOME": scratch,
            "SPARK_LOCAL_IP": HOST,
            "SPARK_LOCAL_HOSTNAME": HOST,
            "SPARK_LOCAL_DIRS": scratch,
            "PYSPARK_PYTHON": sys.executable,
            "OPENBLAS_NUM_THREADS": "1",
            "OMP_NUM_THREADS": "1",
        }
        stack.enter_context(mock.patch.dict(os.environ, environment))
        settings = pyspark.SparkConf().setAll(list(SETTINGS.items()))
        # The master runs inside the driver, and starts a new executor for each that dies.
        master = f"local-cluster[{self.size},1,{EXECUTOR_MIB}]"
        self.context = stack.enter_context(pyspark.SparkContext(master, "storm", conf=settings))
        self._driver = self.context._gateway.proc.pid
        self._tracker = self.context._jsc.sc().statusTracker()
        self._executors: list[int | None] = [None] * self.size
        self._daemons: dict[int, list[int]] = {}

    def _processes(self) -> list[list[int]]:
        """A JVM has so many threads to ask for children that it is asked only while one is missing."""
        self._executors = [pid if pid and psutil.pid_exists(pid) else None for pid in self._executors]
        if None in self._executors:
            new = filter(_is_executor, set(_children(self._driver)) - set(self._executors))
            self._executors = [pid or next(new, None) for pid in self._executors]
        return [self._family(pid) if pid else [] for pid in self._executors]

    def _family(self, executor: int) -> list[int]:
        """The JVM, its Python daemon, and the processes that the daemon forks for tasks."""
        daemons = list(filter(psutil.pid_exists, self._daemons.get(executor, ()))) or _children(executor)
        self._daemons[executor] = daemons
        return [executor, *daemons, *(pid for daemon in daemons for pid in _children(daemon))]

    def _running_tasks(self) -> dict[int, int]:
        """By the port of each registered executor, and of the driver."""
        return {info.port(): info.numRunningTasks() for info in self._tracker.getExecutorInfos()}

    def _settled(self) -> bool:
        running = self._running_tasks()
        return len(running) == self.size + 1 and not any(running.values())

    def busy(self) -> list[int]:
        ports = {port for port, tasks in self._running_tasks().items() if tasks}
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


def _is_executor(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return EXECUTOR in psutil.Process(pid).cmdline()
    return False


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
