"""Clusters for tests. They run with validation on, and fail a test that leaves anything behind."""

import asyncio
import contextlib
import functools
import gc
import inspect
import logging
import os
import time

import dask
from distributed import Client, LocalCluster, Scheduler, Worker

import dask_ccam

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


def _leftovers(scheduler, workers):
    plugin = scheduler.plugins.get("ccam")
    on_workers = [key for worker in workers if worker.status.name == "running" for key in worker.data]
    return [*scheduler.tasks, *on_workers, *(plugin.leftovers() if plugin else ())]


async def assert_clean(dask_scheduler, workers=(), timeout=20):
    deadline = time.monotonic() + timeout
    plugin = dask_scheduler.plugins.get("ccam")
    if plugin and plugin.boundary.errors:
        raise plugin.boundary.errors[0]
    for attempt in range(10**6):
        if not _leftovers(dask_scheduler, workers) or time.monotonic() > deadline:
            break
        if attempt % 25 == 15:
            gc.collect()
        await asyncio.sleep(0.02)
    assert not _leftovers(dask_scheduler, workers)
    dask_scheduler.validate_state()
    failures = ("scheduler-transition-failed",)
    assert not [event for _, event in dask_scheduler.get_events("transitions") if event["action"] in failures]
    for topic in ("invalid-worker-transition", "invalid-worker-task-state", "worker-fail-hard"):
        assert not dask_scheduler.get_events(topic)


def ccam_cluster(workers=4, nthreads=1, config=None, install=True, worker_kwargs=None, timeout=TIMEOUT):
    """Run `async def test(c, s, *workers, ...)` on a cluster in this process.

    `c` is an async client. Keyword-only parameters are pytest's fixtures and parameters.
    """

    def decorate(test):
        async def run(**fixtures):
            async with contextlib.AsyncExitStack() as stack:
                s = await stack.enter_async_context(Scheduler(dashboard=False, **LOOPBACK))
                ws = [
                    await stack.enter_async_context(
                        start_worker(s, name=i, nthreads=nthreads, **worker_kwargs or {})
                    )
                    for i in range(workers)
                ]
                c = await stack.enter_async_context(Client(s.address, asynchronous=True))
                if install:
                    await dask_ccam.install(c)
                await asyncio.wait_for(test(c, s, *ws, **fixtures), timeout)
                await assert_clean(s, ws, timeout / 3)

        @functools.wraps(test)
        def wrapper(**fixtures):
            with dask.config.set(CONFIG | (config or {})):
                asyncio.run(run(**fixtures))

        parameters = inspect.signature(test).parameters.values()
        wrapper.__signature__ = inspect.Signature([p for p in parameters if p.kind is p.KEYWORD_ONLY])
        return wrapper

    return decorate


def start_worker(scheduler, **options):
    """A further worker in this process; use it with `async with`."""
    return Worker(scheduler.address, dashboard=False, **{"nthreads": 1} | LOOPBACK | options)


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
