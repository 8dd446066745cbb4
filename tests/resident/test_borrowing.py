"""`encode` of a persisted matrix, whose chunks are then the plain blocks."""

import asyncio
from itertools import combinations
from unittest import mock

import dask.array as da
import numpy as np
import pytest
from cluster_tools import ccam_cluster, plugin_of, start_worker, totals, until
from distributed import futures_of
from holding import frozen
from numpy.testing import assert_array_equal
from resident_tools import (
    assert_fails,
    assert_guarantee,
    blocked,
    blocks_on,
    kill,
    parity_on,
    sample,
    scattered,
)

import dask_ccam
from dask_ccam._resident.scheduler.registry import ResidentRegistry
from dask_ccam._resident.scheme import MatrixScheme

AT_ONCE = {"ccam.repair-delay": 0}
PATIENT = {"ccam.repair-delay": "1h"}


def rows(s):
    return {row["kind"]: row for row in totals(s)["residents"]}


def stored_bytes(s):
    return sum(ws.nbytes for ws in s.workers.values())


async def healthy(s, n):
    await until(lambda: [(row["n"], row["state"]) for row in rows(s).values()] == [(n, "healthy")] * 2)


async def persisted(c, a, height, homes, redundancy=1):
    """Chunk i starts on `homes[i]`, over and over."""
    parts = [a[top : top + height] for top in range(0, len(a), height)]
    futures = [
        await c.scatter(part, workers=[homes[i % len(homes)].address], hash=False)
        for i, part in enumerate(parts)
    ]
    x = da.concatenate([da.from_delayed(f, part.shape, a.dtype) for f, part in zip(futures, parts)])
    return await dask_ccam.persist(x, redundancy=redundancy)


def test_only_even_chunks_that_are_many_and_small_enough_are_borrowed():
    def borrows(heights, code="rkrp", budget=np.inf):
        scheme = MatrixScheme.dense((sum(heights), 10), code, 1, "abcd", 2**20, 2**20)
        return scheme.borrowing(heights, np.dtype(float), 4, budget).borrowed is not None

    assert borrows([5, 5, 5]) and borrows([5, 5, 5, 2])
    assert not any(map(borrows, [[5, 5], [5, 4, 5], [5, 5, 6], [5, 5, 5, 0]]))
    assert not borrows([5, 5, 5], code="orthopoly") and not borrows([5, 5, 5], budget=1200)


@pytest.mark.parametrize("order", [[0, 1, 2, 3], [0, 0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3]])
@pytest.mark.parametrize("dtype", ["f8", "i8"])
@ccam_cluster(workers=4, config=PATIENT)
async def test_only_the_mixes_are_stored(c, s, *workers, dtype, order):
    a = sample(np.random.default_rng(0), (12 * 51 - 7, 300), dtype)
    x = await persisted(c, a, 51, [workers[i] for i in order])
    A = await dask_ccam.encode(x, redundancy=1)
    await until(lambda: stored_bytes(s) < 1.75 * a.nbytes)
    assert sum(len(blocks_on(worker)) for worker in workers) == 4
    assert rows(s)["coded"]["nbytes"] < 0.45 * a.nbytes
    await healthy(s, 4)
    assert_guarantee(await c.compute(A @ a[0]), a, a[0])
    assert_guarantee(await c.compute(A.T @ a[:, 0]), a.T, a[:, 0])
    with frozen(workers[0]):
        assert_guarantee(await c.compute(A @ a[1]), a, a[1])
        assert_array_equal(await c.compute(A.to_dask()), a)


@pytest.mark.parametrize("lost", list(combinations(range(5), 2))[::3])
@pytest.mark.parametrize("dtype", ["f4", "i2"])
@ccam_cluster(workers=5, config=AT_ONCE)
async def test_both_survive_their_redundancy_and_heal(c, s, *workers, dtype, lost):
    a = sample(np.random.default_rng(1), (7 * 11 + 3, 20), dtype)
    x = await persisted(c, np.asfortranarray(a), 11, workers, redundancy=2)
    A = await dask_ccam.encode(x, redundancy=2)
    await kill(s, *(workers[i] for i in lost))
    assert_guarantee(await c.compute(A @ a[0]), a, a[0])
    await healthy(s, 3)
    assert_array_equal(await c.compute(A.to_dask()), a)
    assert_array_equal(await c.compute(x), a)


@ccam_cluster(workers=4, config=PATIENT)
async def test_either_may_be_released_first(c, s, *workers):
    a = np.random.default_rng(2).random((60, 20))
    x = await persisted(c, a, 10, workers)
    A = await dask_ccam.encode(x, redundancy=1)
    del A
    await until(lambda: list(rows(s)) == ["persisted"] and not any(map(blocks_on, workers)))
    A = await dask_ccam.encode(x, redundancy=1)
    del x
    await until(lambda: len(s.clients[c.id].wants_what) == 1)
    await kill(s, workers[0])
    async with start_worker(s):
        await until(lambda: rows(s)["coded"]["state"] == "healthy")
        await kill(s, workers[1])
        assert_array_equal(await c.compute(A.to_dask()), a)
        del A
        await until(lambda: not rows(s) and not any(map(parity_on, workers[2:])))


@ccam_cluster(workers=4, config=PATIENT)
async def test_without_redundancy_nothing_is_stored(c, s, *workers):
    a = np.random.default_rng(3).random((40, 20))
    A = await dask_ccam.encode(await persisted(c, a, 10, workers), redundancy=0)
    assert not any(map(blocks_on, workers))
    assert_guarantee(await c.compute(A @ a[0]), a, a[0])


def unrepeatable(block):
    return np.random.default_rng().random(block.shape)


@ccam_cluster(workers=4, config=PATIENT)
async def test_a_chunk_that_is_computed_anew_is_not_mixed_with_the_old_ones(c, s, *workers):
    lazy = da.zeros((30, 20), chunks=(10, 20)).map_blocks(unrepeatable)
    x = await dask_ccam.persist(lazy, redundancy=1)
    a, A = await c.compute(x), await dask_ccam.encode(x, redundancy=1)
    first = futures_of(x)[0].key
    await c.cancel(futures_of(x)[:1], force=True)
    await until(lambda: first not in s.tasks)
    x = c.persist(lazy)
    assert (await c.compute(x) != a).any()
    assert_array_equal(await c.compute(A.to_dask()), a)
    assert_guarantee(await c.compute(A @ a[0]), a, a[0])


@ccam_cluster(workers=3, config=PATIENT)
async def test_chunks_of_part_rows_are_copied(c, s, *workers):
    a = np.random.default_rng(4).random((40, 20))
    x = await dask_ccam.persist((await scattered(c, a, 10)).rechunk(10), redundancy=1)
    A = await dask_ccam.encode(x, redundancy=1)
    assert rows(s)["coded"]["nbytes"] > 1.4 * a.nbytes
    assert_array_equal(await c.compute(A.to_dask()), a)


@pytest.mark.parametrize("homes", [4, 1])
@ccam_cluster(workers=4, config=AT_ONCE)
async def test_a_worker_that_dies_during_encoding_is_done_without(c, s, *workers, homes):
    a = np.random.default_rng(5).random((60, 20))
    x = await persisted(c, a, 10, workers[:homes])
    async with blocked(workers[0]):
        encoding = asyncio.ensure_future(dask_ccam.encode(x, redundancy=1))
        await until(lambda: s.workers[workers[0].address].processing)
        await kill(s, workers[0])
    A = await encoding
    await healthy(s, 3)
    assert_array_equal(await c.compute(A.to_dask()), a)


def zero_in_place(block):
    block[...] = 0
    return block.sum(keepdims=True)


@pytest.mark.parametrize("changed", [1, 12])
@pytest.mark.parametrize("through_a_view", [False, True])
@ccam_cluster(workers=4, config=PATIENT | {"optimization.fuse.active": False})
async def test_a_chunk_that_is_changed_in_place_gives_no_wrong_product(
    c, s, *workers, through_a_view, changed
):
    a = sample(np.random.default_rng(0), (12 * 8, 30), "f8")
    x = await persisted(c, a, 8, workers)
    A = await dask_ccam.encode(x, redundancy=1)
    await healthy(s, 4)
    for chunk in futures_of(x)[:changed]:
        for holder in [ws.address for ws in s.tasks[chunk.key].who_has]:
            here = {"workers": [holder], "pure": False}
            await c.submit(
                zero_in_place, c.submit(np.transpose, chunk, **here) if through_a_view else chunk, **here
            )
    del chunk
    product = c.compute(A @ a[0])
    if await product.exception():
        await assert_fails(product, dask_ccam.DataLost, "in place")
    else:
        assert_guarantee(await product, a, a[0])


@pytest.mark.parametrize("victim", range(5))
@ccam_cluster(workers=5, config=AT_ONCE)
async def test_a_repair_of_the_chunks_never_brings_two_blocks_together(c, s, *workers, victim):
    a = sample(np.random.default_rng(0), (15 * 4, 24), "f8")
    x = await persisted(c, a, 4, workers, redundancy=2)
    A = await dask_ccam.encode(x, redundancy=2)
    await healthy(s, 5)
    (encoding,) = plugin_of(s).extension(ResidentRegistry).chunks.borrowers
    with mock.patch.object(encoding, "_repair", return_value=None):  # it may come too late
        await kill(s, workers[victim])
        await until(lambda: (rows(s)["persisted"]["n"], rows(s)["persisted"]["state"]) == (4, "healthy"))
        await asyncio.sleep(5)
        assert rows(s)["coded"]["spare"] == 1
        await kill(s, workers[victim - 1])
        assert_guarantee(await c.compute(A @ a[0]), a, a[0])
