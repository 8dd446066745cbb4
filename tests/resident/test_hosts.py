"""Resident data on several hosts, which are addresses of the loopback interface."""

import contextlib
import sys

import dask
import numpy as np
import pytest
from cluster_tools import ccam_cluster, plugin_of, start_worker, totals, until
from holding import frozen
from numpy.testing import assert_allclose
from resident_tools import blocked, kill, row_of, scattered

import dask_ccam
from dask_ccam._protect.fences import Fences

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs all of 127.0.0.0/8")
VALUES = np.random.default_rng(0).random((120, 10))


@contextlib.asynccontextmanager
async def hosts_of(s, count):
    async with contextlib.AsyncExitStack() as stack:
        yield [
            [await stack.enter_async_context(start_worker(s, host=f"127.0.0.{2 + i}")) for _ in range(2)]
            for i in range(count)
        ]


async def keep(how, x, redundancy=1):
    """A function that gives the lazy sums of the columns."""
    kept = await getattr(dask_ccam, how)(x, redundancy=redundancy)
    return {
        "persist": lambda: kept.sum(axis=0),
        "encode": lambda: kept.to_dask().sum(axis=0),
        "replicate": lambda: dask_ccam.map_reduce(lambda rows: rows.sum(axis=0), kept),
    }[how]


@pytest.mark.parametrize("lost", range(3))
@pytest.mark.parametrize("how", ["persist", "encode", "replicate"])
@ccam_cluster(workers=0)
async def test_any_host_may_be_lost(c, s, *, how, lost):
    async with hosts_of(s, 3) as hosts:
        sums = await keep(how, await scattered(c, VALUES, 10))
        assert row_of(s)["spare_hosts"] == 1
        async with blocked(*(worker for host in hosts if host is not hosts[lost] for worker in host)):
            await kill(s, *hosts[lost])
        assert_allclose(await c.compute(sums()), VALUES.sum(axis=0))


@pytest.mark.parametrize("how", ["persist", "encode"])
@ccam_cluster(workers=0, config={"ccam.repair-delay": "0.5s"})
async def test_redundancy_returns_while_a_host_stays_silent(c, s, *, how):
    async with hosts_of(s, 3) as (silent, doomed, _):
        sums = await keep(how, await scattered(c, VALUES, 10))
        with frozen(silent[0]), frozen(silent[1]):
            assert_allclose(await c.compute(sums()), VALUES.sum(axis=0))
            await until(
                lambda: [row_of(s)[name] for name in ("n", "state", "spare_hosts")] == [2, "healthy", 1]
            )
            assert any("127.0.0.2 has fallen silent" in event["message"] for event in totals(s)["events"])
            await kill(s, *doomed)
            assert_allclose(await c.compute(sums()), VALUES.sum(axis=0))


@ccam_cluster(workers=0)
async def test_with_too_few_hosts_the_report_says_what_is_survived(c, s):
    async with hosts_of(s, 2):
        sums = await keep("persist", await scattered(c, VALUES, 10), redundancy=2)
        assert row_of(s)["spare"] == 2 and row_of(s)["spare_hosts"] < 2 and "host" in row_of(s)["note"]
        assert_allclose(await c.compute(sums()), VALUES.sum(axis=0))


@pytest.mark.parametrize("how", ["persist", "encode"])
@ccam_cluster(workers=3, config={"ccam.repair-delay": "1h"})
async def test_a_fence_may_cost_no_more_than_the_redundancy(c, s, *workers, how):
    losses = plugin_of(s).extension(Fences).losses
    sums = await keep(how, await scattered(c, VALUES, 10))
    first, second, _ = s.workers.values()
    await until(lambda: not losses.bill(first, {first}).obstacle)
    assert "only copy" in losses.bill(first, {first, second}).obstacle
    assert_allclose(await c.compute(sums()), VALUES.sum(axis=0))


@ccam_cluster(workers=3)
async def test_without_rescue_nothing_around_a_step_is_copied(c, s, *workers):
    coded = await dask_ccam.encode(VALUES, redundancy=1)
    for rescue in (True, False):
        with dask.config.set({"ccam.rescue": rescue}):
            future = c.compute((coded @ np.full(10, 1.0 + rescue)).sum())
        assert_allclose(await future, (1 + rescue) * VALUES.sum())
        assert plugin_of(s).tasks.records[s.tasks[future.key]].rescue is rescue
