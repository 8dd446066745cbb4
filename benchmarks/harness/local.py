"""A local cluster, and the time and memory that a job takes on it."""

from __future__ import annotations

import logging
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import psutil
from distributed import Client, LocalCluster

SAMPLE_SECONDS = 0.02


class Cost(NamedTuple):
    """What one job took."""

    seconds: float
    resident_mb: float  # the peak of the workers' summed resident memory
    held_mb: float  # the peak of the chunks that they hold, copies and spilled ones included


@contextmanager
def local_cluster(workers: int, **options: Any) -> Iterator[Client]:
    defaults = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": logging.ERROR}
    with (
        LocalCluster(n_workers=workers, threads_per_worker=1, **defaults | options) as cluster,
        Client(cluster) as client,
    ):
        yield client


def worker_pids(client: Client) -> list[int]:
    return [nanny.pid for nanny in client.cluster.workers.values()]


def measure(client: Client, job: Callable[[], object], may_lose_workers: bool = False) -> Cost:
    """Run `job`, and wait until the cluster has let go of its tasks. Raises if a worker died."""
    scheduler, pids = client.cluster.scheduler, worker_pids(client)
    samples, done, tasks_before = [], threading.Event(), len(scheduler.tasks)

    def sample() -> None:
        while not samples or not done.wait(SAMPLE_SECONDS):
            with suppress(psutil.NoSuchProcess):
                processes = map(psutil.Process, filter(None, worker_pids(client)))
                held = sum(worker.nbytes for worker in list(dict.values(scheduler.workers)))
                samples.append((sum(process.memory_info().rss for process in processes), held))

    sampler = threading.Thread(target=sample)
    sampler.start()
    start = time.perf_counter()
    try:
        job()
        seconds = time.perf_counter() - start
    finally:
        done.set()
        sampler.join()
    if worker_pids(client) != pids and not may_lose_workers:
        raise RuntimeError("a worker was killed")
    deadline = time.monotonic() + 30
    while len(scheduler.tasks) > tasks_before:
        if time.monotonic() > deadline:
            raise RuntimeError("the job left tasks on the scheduler")
        time.sleep(0.02)
    time.sleep(0.2)  # for the workers to free what the scheduler has forgotten
    return Cost(seconds, *(max(series) / 1e6 for series in zip(*samples)))


def median(costs: list[Cost]) -> Cost:
    return Cost(*map(statistics.median, zip(*costs)))
