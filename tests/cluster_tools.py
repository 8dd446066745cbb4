"""Clusters for tests. They run with validation on, and fail a test that leaves anything behind."""

import asyncio
import contextlib
import functools
import gc
import inspect
import itertools
import logging
import os
import sys
import time

import dask
from distributed import Client, LocalCluster, Scheduler, Worker

import dask_ccam
from virtual import VirtualCluster, checks

CONFIG = {
    "distributed.scheduler.validate": True,
    "distributed.worker.validate": True,
    "distributed.worker.profile.enabled": False,
    "distributed.deploy.lost-worker-timeout": "1h",
}
TIMEOUT = float(os.environ.get("CCAM_TEST_TIMEOUT", 90))
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


async def until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        await asyncio.sleep(0.01)


def wait_until(condition, timeout=30):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def plugin_of(scheduler):
    return scheduler.plugins["ccam"]


def totals(scheduler):
    return plugin_of(scheduler).snapshot()


async def assert_clean(dask_scheduler, workers=(), timeout=20):
    def leftovers():
        return checks.leftovers(dask_scheduler, [w for w in workers if w.status.name == "running"])

    deadline = time.monotonic() + timeout
    for attempt in itertools.count():
        if not leftovers() or time.monotonic() > deadline:
            break
        if attempt % 25 == 15:
            gc.collect()
        await asyncio.sleep(0.02)
    checks.raise_errors(dask_scheduler)
    assert not leftovers()
    dask_scheduler.validate_state()
    checks.SchedulerCheck(dask_scheduler)()


def ccam_cluster(
    workers=4, nthreads=1, config=None, install=True, worker_kwargs=None, timeout=TIMEOUT, real=False
):
    """Run `async def test(c, s, *workers, ...)` on a cluster in this process, in virtual time unless `real`.

    `c` is an async client. Keyword-only parameters are pytest's fixtures and parameters.
    """

    def decorate(test):
        async def run(c, s, fixtures):
            async with contextlib.AsyncExitStack() as stack:
                options = {"nthreads": nthreads} | (worker_kwargs or {})
                ws = [
                    await stack.enter_async_context(start_worker(s, name=i, **options))
                    for i in range(workers)
                ]
                if install:
                    await dask_ccam.install(c)
                await asyncio.wait_for(test(c, s, *ws, **fixtures), timeout)
                await assert_clean(s, ws, timeout / 3)

        async def run_in_real_time(fixtures):
            async with Scheduler(dashboard=False, **LOOPBACK) as s, Client(s.address, asynchronous=True) as c:
                await run(c, s, fixtures)

        @functools.wraps(test)
        def wrapper(**fixtures):
            with dask.config.set(CONFIG | (config or {})):
                if real:
                    return asyncio.run(run_in_real_time(fixtures))
                with VirtualCluster(0, modules=[sys.modules[test.__module__]]) as cluster:
                    cluster.scheduler.virtual_cluster = cluster
                    cluster.run(run(cluster.client, cluster.scheduler, fixtures))

        parameters = inspect.signature(test).parameters.values()
        wrapper.__signature__ = inspect.Signature([p for p in parameters if p.kind is p.KEYWORD_ONLY])
        return wrapper

    return decorate


def start_worker(scheduler, **options):
    """A further worker in this process; use it with `async with`."""
    options = {"nthreads": 1, "name": None} | LOOPBACK | options
    if cluster := getattr(scheduler, "virtual_cluster", None):
        return cluster.new_worker(**options)
    return Worker(scheduler.address, dashboard=False, **options)


class KillBudget:
    """One kill for each job, so that Dask's own limit on a task's deaths is never reached by chance."""

    def __init__(self):
        self._kills, self._at_start = 0, []

    @contextlib.contextmanager
    def job(self):
        self._at_start.append(kills := self._kills)
        try:
            yield
        finally:
            self._at_start.remove(kills)

    def take(self):
        allowed = min([self._kills, *self._at_start]) == self._kills
        self._kills += allowed
        return allowed


@contextlib.contextmanager
def process_cluster(workers=3, config=None, **options):
    """A synchronous client on worker processes. Drop every future before the block ends."""
    options = {"threads_per_worker": 1, "silence_logs": logging.CRITICAL} | LOOPBACK | options
    with (
        dask.config.set(CONFIG | (config or {})),
        LocalCluster(n_workers=workers, **options) as cluster,
        Client(cluster) as client,
    ):
        dask_ccam.install(client)
        yield client
        client.sync(assert_clean, cluster.scheduler)
