"""The sweep on Spark, with speculation and the exclusion of failing executors turned on."""

from __future__ import annotations

import contextlib

import psutil

from benchmarks.fleet import spark_task
from benchmarks.fleet.hosts import Processes
from benchmarks.fleet.jobs import THREADS, Job, sweep_costs
from benchmarks.harness import spark

SETTINGS = {
    "spark.excludeOnFailure.enabled": "true",
    "spark.excludeOnFailure.application.enabled": "false",  # or one run's fault would cost the next a worker
}


class SparkHosts(Processes):
    """It has no pause for memory, and an executor that is killed does not get its device back."""

    WEATHERS = "calm", "sick", "uneven", "tail", "hang", "broken", "freeze"

    def _start(self, stack: contextlib.ExitStack) -> None:
        self._context = spark.start(stack, self.size, THREADS, SETTINGS)

    def _executors(self) -> dict[int, psutil.Process]:
        started = psutil.Process(spark.driver(self._context)).children()
        return {
            spark_task.executor_number(each.cwd()): each for each in started if spark.is_executor(each.pid)
        }

    def _family(self, worker: int) -> list[psutil.Process]:
        executor = self._executors()[worker]
        return [executor, *executor.children(recursive=True)]

    def _is_at_rest(self) -> bool:
        return list(spark.running_tasks(self._context).values()) == [0] * (self.size + 1)

    def job(self, name: str, seed: int) -> Job:
        calls = list(enumerate(sweep_costs(self.size), seed))

        def run() -> None:
            numbers = self._context.parallelize(calls, len(calls)).map(spark_task.trial).collect()
            assert numbers == [number for number, _ in calls]

        return run

    def busy(self) -> list[int]:
        return list(range(self.size))

    def pause(self, worker: int) -> None:
        raise NotImplementedError
