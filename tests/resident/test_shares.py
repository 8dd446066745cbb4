"""Partial work: a step multiplies k blocks of each stripe, shared out by speed."""

from collections import Counter

import numpy as np
import pytest
from cluster_tools import ccam_cluster, plugin_of, start_worker, totals, until
from holding import Hold, frozen, frozen_with_last_copies, role
from resident_tools import assert_guarantee, kill, repaired

import dask_ccam
from dask_ccam import _tuning as tuning
from dask_ccam._protocol.marks import Mark, Terms
from dask_ccam._resident import worker as resident_tasks
from dask_ccam._resident.scheduler.layout import WorkerSets
from dask_ccam._resident.scheduler.races import ProductRace
from dask_ccam._resident.scheduler.registry import ResidentRegistry
from dask_ccam._resident.shares import Holding, lateness, share_blocks
from dask_ccam._resident.spec import PLACEHOLDER, ProductRequest

STRIPES = [
    (6, [Holding(f"w{(i + 2 * stripe) % 8}", stripe, i, i if i < 6 else None) for i in range(8)])
    for stripe in range(8)
]
CALM = {f"w{i}": 1.0 for i in range(8)}


def loads(speeds):
    dealt = share_blocks(STRIPES, speeds)
    assert Counter(holding.stripe for holding in set(dealt)) == dict.fromkeys(range(8), 6)
    return Counter(holding.worker for holding in dealt)


def test_shares_follow_the_speeds():
    assert loads(CALM) == dict.fromkeys(CALM, 6)
    assert all(holding.piece is not None for holding in share_blocks(STRIPES, CALM))
    uneven = CALM | {f"w{i}": 0.5 for i in range(4)}
    assert loads(uneven) == {worker: 8 * speed for worker, speed in uneven.items()}
    without_one = loads(CALM | {"w0": 0.0})
    assert "w0" not in without_one and max(without_one.values()) == 7
    assert share_blocks(STRIPES, {f"w{i}": 1.0 for i in range(5)}) is None


def test_two_copies_of_a_piece_count_once():
    held = [Holding("a", 0, 0, 0), Holding("b", 0, 3, 0), Holding("c", 0, 2, None)]
    assert [h.worker for h in share_blocks([(2, held)], {"a": 1, "b": 1, "c": 0.1})] == ["a", "c"]


def test_lateness_is_judged_by_the_first_half():
    assert 1.2 <= lateness(1.0, 0.0) == lateness(1.0, 99.0) < 1.4
    assert 1.4 <= lateness(None, 1.0) < 3.1


@pytest.fixture
def small_shares(monkeypatch):
    monkeypatch.setattr(tuning, "MIN_BLOCK_BYTES", 1)


@pytest.mark.usefixtures("small_shares")
@pytest.mark.parametrize("fault", ["none", "held", "frozen", "killed"])
@ccam_cluster(config={"ccam.repair-delay": "1h"})
async def test_spares_are_multiplied_only_for_a_late_share(c, s, *workers, fault, monkeypatch):
    rng, blocks, multiply = np.random.default_rng(0), [], resident_tasks.multiply_block
    monkeypatch.setattr(resident_tasks, "multiply_block", lambda *args: blocks.append(1) or multiply(*args))
    a, x = rng.random((120, 10)), rng.random((10, 3))
    coded = await dask_ccam.encode(a, redundancy=1)
    if fault == "none":
        monkeypatch.setattr("dask_ccam._resident.scheduler.races.lateness", lambda *times: np.inf)
        assert_guarantee(await c.compute(coded @ x), a, x)
        assert len(blocks) == 4 * 3 and totals(s)["decoded_blocks"] == 0
        return
    with frozen(workers[0]) if fault == "frozen" else Hold(workers[:1], role("parity")) as hold:
        future = c.compute(coded @ x)
        if fault == "killed":
            hold.free.set()
            await kill(s, workers[0])
        assert_guarantee(await future, a, x)
    assert fault == "killed" or totals(s)["decoded_blocks"] == 1


@pytest.mark.usefixtures("small_shares")
@ccam_cluster(config={"ccam.repair-delay": "1h"})
async def test_shares_are_made_again_if_their_last_copies_freeze(c, s, *workers):
    rng = np.random.default_rng(0)
    a, x = rng.random((120, 10)), rng.random((10, 3))
    coded = await dask_ccam.encode(a, redundancy=1)
    with Hold(workers, role("decode")) as hold:
        future = c.compute(coded @ x)
        async with frozen_with_last_copies(s, hold):
            assert_guarantee(await future, a, x)


@pytest.mark.usefixtures("small_shares")
@ccam_cluster(nthreads=2, config={"ccam.repair-delay": "0s"})
async def test_spares_are_not_taken_from_a_newer_code(c, s, *workers):
    """The races are never started, so that only this test calls their spares."""
    plugin, dtype = plugin_of(s), np.dtype(float)
    coded = await dask_ccam.encode(np.random.default_rng(0).random((120, 10)), redundancy=1)
    residents = plugin.extension(ResidentRegistry)
    (encoding,) = (dataset.original for dataset in residents.datasets.values())

    def all_healthy():
        return WorkerSets(*[frozenset(s.workers)] * 3)

    def race():
        request = ProductRequest(encoding.view, range(len(encoding.groups)), dtype, flip=False)
        mark = Mark(Terms("token", dtype, rescue=True), PLACEHOLDER, shape=(120,))
        speeds = dict.fromkeys(s.workers, 1.0)
        return ProductRace(encoding, "key", mark, "name", request, np.ones(10), all_healthy(), speeds)

    def blocks_added_by_spares(race):
        before = len(race.blocks)
        assert race.spares and race.call_spares_if_late(all_healthy(), plugin.costs)
        return len(race.blocks) - before

    def is_settled(n):
        return not encoding.jobs and all(g.code.n == len(encoding.holders(g)) == n for g in encoding.groups)

    await kill(s, workers[3])
    await until(lambda: is_settled(3))
    assert blocks_added_by_spares(race()) > 0
    older = race()
    async with start_worker(s):
        await until(lambda: is_settled(4))
        assert blocks_added_by_spares(older) == 0
    del coded


@pytest.mark.usefixtures("small_shares")
@ccam_cluster(nthreads=2, config={"ccam.repair-delay": "0s"})
async def test_a_step_is_right_if_the_code_changes_while_it_runs(c, s, *workers):
    rng = np.random.default_rng(0)
    a, x = rng.random((120, 10)), rng.random((10, 3))
    coded = await dask_ccam.encode(a, redundancy=1)
    await kill(s, workers[3])
    await repaired(s, 3, 1)
    with Hold(workers[:1], role("parity")) as hold:
        future = c.compute(coded @ x)
        await until(lambda: hold.held)
        async with start_worker(s):
            await repaired(s, 4, 1)
            hold.free.set()
            assert_guarantee(await future, a, x)
