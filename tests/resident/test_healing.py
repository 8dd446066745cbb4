"""A CodedArray while workers stall, die, retire and join."""

import asyncio
import contextlib

import dask.array as da
import numpy as np
import pytest
from cluster_tools import ccam_cluster, plugin_of, start_worker, totals, until
from resident_tools import (
    assert_fails,
    assert_guarantee,
    blocked,
    blocks_on,
    kill,
    repaired,
    row_of,
    sample,
    scattered,
)

import dask_ccam
from dask_ccam._resident.scheduler.registry import ResidentRegistry

AT_ONCE = {"ccam.repair-delay": 0}
PATIENT = {"ccam.repair-delay": "1h"}


@pytest.mark.parametrize("dtype", ["i8", "f8", "f4"])
@ccam_cluster(workers=8, config=AT_ONCE | {"array.chunk-size": "400 KiB"})
async def test_scattered_data_survives_two_losses_and_then_two_more(c, s, *workers, dtype):
    a = sample(np.random.default_rng(0), (480, 200), dtype)
    A = await dask_ccam.encode(await scattered(c, a, 50), redundancy=2)
    await until(lambda: sum(ws.nbytes for ws in s.workers.values()) <= 1.5 * a.nbytes)
    assert row_of(s)["nbytes"] > 8 / 6 * a.nbytes * 0.999
    await kill(s, *workers[:2])
    await repaired(s, n=6, spare=2)
    await kill(s, *workers[2:4])
    assert (await c.compute(A.to_dask())).tobytes() == a.tobytes()
    assert_guarantee(await c.compute(A @ a[0]), a, a[0])


@ccam_cluster(workers=5, config=PATIENT)
async def test_the_bound_holds_after_twenty_repairs(c, s, *workers):
    rng = np.random.default_rng(1)
    a = rng.standard_normal((60, 40)) * 10.0 ** (rng.uniform(-100, 100, (60, 1)) + rng.uniform(-3, 3, 40))
    a[3], a[:, 7] = 0, 0
    x = rng.standard_normal((40, 3))
    A = await dask_ccam.encode(await scattered(c, a, 25), redundancy=2)
    workers = list(workers)
    async with contextlib.AsyncExitStack() as stack:
        for _ in range(20):
            await kill(s, workers.pop(0))
            workers.append(await stack.enter_async_context(start_worker(s)))
            await repaired(s, n=5, spare=2)
        await kill(s, *workers[:2])
        assert_guarantee(await c.compute(A @ x), a, x)
        assert (await c.compute(A.to_dask())).tobytes() == a.tobytes()


@ccam_cluster(workers=5, config=AT_ONCE)
async def test_the_code_shrinks_with_the_cluster_and_grows_back(c, s, *workers):
    a = np.random.default_rng(2).random((50, 8))
    A = await dask_ccam.encode(await scattered(c, a, 50), redundancy=1)
    lazy = A.T @ a
    await c.compute(lazy)
    for n in (4, 3, 2):
        await kill(s, workers[n])
        await repaired(s, n=n, spare=1)
    await kill(s, workers[1])
    await until(lambda: row_of(s)["state"] == "degraded")
    async with start_worker(s), start_worker(s):
        await repaired(s, n=3, spare=1)
        await kill(s, workers[0])
        assert_guarantee(await c.compute(lazy), a.T, a)


@ccam_cluster(workers=4, config=AT_ONCE)
async def test_too_many_losses_are_recomputed_where_dask_can(c, s, *workers):
    source = (da.random.default_rng(3).random((60, 10), chunks=(25, 4)) + 1).rechunk(20)
    a = await c.compute(source)
    A = await dask_ccam.encode(c.persist(source), redundancy=1)
    await until(lambda: len(s.tasks) == 5)
    await kill(s, *workers[:3])
    assert_guarantee(await c.compute(A.T @ a), a.T, a)
    np.testing.assert_array_equal(await c.compute(A.to_dask()), a)


@ccam_cluster(workers=4, config=PATIENT)
async def test_too_many_losses_of_scattered_data_say_what_was_lost(c, s, *workers):
    A = await dask_ccam.encode(await scattered(c, np.ones((30, 4)), 10), redundancy=1)
    await until(lambda: len(s.tasks) == 5)
    async with blocked(*workers):
        running = c.compute(A @ np.ones(4))
        await until(lambda: all(ws.processing for ws in s.workers.values()))
        await kill(s, *workers[:2])
    for future in (running, c.compute(A.to_dask()), c.compute(A.T @ np.ones(30))):
        await assert_fails(future, RuntimeError, r"lost rows 0 to 29 \(2 of 4 blocks left, 3 needed\)")
    assert (row_of(s)["state"], row_of(s)["spare"]) == ("lost", 0)


@ccam_cluster(workers=6, config=AT_ONCE)
async def test_retirement_and_the_memory_manager_do_not_undo_the_spread(c, s, *workers):
    a = np.random.default_rng(4).random((60, 10))
    A = await dask_ccam.encode(await scattered(c, a, 10), redundancy=1)
    await c.compute(A.to_dask())
    await c.amm.run_once()
    await c.rebalance()
    await repaired(s, n=6, spare=1)
    assert len(await c.retire_workers([worker.address for worker in workers[:3]])) == 3
    await repaired(s, n=3, spare=1)
    await until(lambda: [len(blocks_on(worker)) for worker in workers[3:]] == [1, 1, 1])
    await kill(s, workers[3])
    np.testing.assert_array_equal(await c.compute(A.to_dask()), a)


@pytest.mark.parametrize("case", ["nan", "inf in x", "identity", "inner scales"])
@ccam_cluster(workers=4, config=PATIENT)
async def test_what_the_guard_refuses_comes_from_exact_stand_ins(c, s, *workers, case):
    rng = np.random.default_rng(5)
    a, x = rng.random((30, 30)), rng.random((30, 2))
    if case == "nan":
        a[::7, 3], a[1::9, 4] = np.nan, np.inf
    elif case == "inf in x":
        a[::2, 0], x[0, 0] = 0, np.inf
    elif case == "identity":
        a, x = np.eye(30), np.eye(30)[:, 15:16]
    else:
        a *= 10.0 ** rng.uniform(-100, 100, a.shape)
        x *= 10.0 ** rng.uniform(-100, 100, (30, 1))
    A = await dask_ccam.encode(await scattered(c, a, 30), redundancy=1)
    assert_guarantee(await c.compute(A @ x), a, x)
    first = next(w for w in workers for key in blocks_on(w) if w.data[key].index == 0)
    s.handle_worker_status_change("paused", first.address, "test")
    for _ in range(2):
        assert_guarantee(await c.compute(A @ x), a, x)
    assert any(w.data[key].index == 4 for w in workers for key in blocks_on(w))


@ccam_cluster(workers=4, config=AT_ONCE)
async def test_a_worker_that_dies_during_encoding_is_done_without(c, s, *workers):
    a = np.random.default_rng(6).random((40, 10))
    async with blocked(workers[0]):
        encoding = asyncio.ensure_future(dask_ccam.encode(a, redundancy=1))
        await until(lambda: s.workers[workers[0].address].processing)
        await kill(s, workers[0])
    A = await encoding
    await repaired(s, n=3, spare=1)
    assert_guarantee(await c.compute(A @ a[0]), a, a[0])


@ccam_cluster(workers=3)
async def test_a_cancelled_encode_leaves_nothing(c, s, *workers):
    async with blocked(*workers):
        encoding = asyncio.ensure_future(dask_ccam.encode(np.ones((9, 9))))
        await until(lambda: totals(s)["residents"])
        encoding.cancel()
        await until(lambda: not totals(s)["residents"])


@ccam_cluster(workers=3)
async def test_uninstalling_drops_the_blocks(c, s, *workers):
    A = await dask_ccam.encode(np.ones((9, 9)))
    await dask_ccam.uninstall(c)
    await until(lambda: not any(map(blocks_on, workers)))
    await assert_fails(c.compute(A @ np.ones(9)), RuntimeError, "uninstall")


loads = []


def noted(block):
    loads.append(block.shape)
    return block


@ccam_cluster(workers=4, config=PATIENT)
async def test_lost_rows_are_recomputed_as_dask_would_though_that_has_effects(c, s, *workers):
    source = da.ones((60, 10), chunks=20).map_blocks(noted, meta=np.empty((0, 0)))
    total = c.compute(source.sum(), optimize_graph=False)  # so that Dask remembers the source's tasks
    A = await dask_ccam.encode(c.persist(source, optimize_graph=False), redundancy=1)
    await total
    await until(lambda: all(ts.state == "released" for ts in s.tasks.values() if "noted" in str(ts.key)))
    keeper = next(worker for worker in workers if total.key in worker.data)
    await kill(s, *(worker for worker in workers if worker is not keeper))
    np.testing.assert_array_equal(await c.compute(A.to_dask()), np.ones((60, 10)))


def unrepeatable(block):
    return np.random.default_rng().random(block.shape)


@ccam_cluster(workers=4, config=PATIENT)
async def test_a_stand_in_goes_when_its_stripe_is_computed_anew(c, s, *workers):
    A = await dask_ccam.encode(da.zeros((30, 5), chunks=-1).map_blocks(unrepeatable), redundancy=1)
    (dataset,) = plugin_of(s).extension(ResidentRegistry).datasets.values()
    (stripe,) = dataset.original.groups
    first, *others = sorted(workers, key=lambda w: w.data[blocks_on(w)[0]].index)
    async with start_worker(s), start_worker(s), start_worker(s):
        s.handle_worker_status_change("paused", first.address, "test")
        dataset.original.need_plain(0)
        await until(lambda: 4 in stripe.blocks)
        s.handle_worker_status_change("running", first.address, "test")
        stand_in, mix = stripe.blocks[4], stripe.blocks[3]
        doomed = [w for w in others if stand_in not in w.data]
        async with blocked(*workers):
            await asyncio.gather(*(s.remove_worker(w.address, stimulus_id="test") for w in doomed))
        await until(lambda: stripe.blocks[3] != mix)
        assert stripe.code.n == 4 and stand_in not in stripe.blocks.values()
        a = await c.compute(A.to_dask())
        assert_guarantee(await c.compute(A @ a[0]), a, a[0])
