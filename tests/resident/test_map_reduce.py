"""Coded map-reduce."""

from collections import namedtuple
from itertools import combinations

import dask
import dask.array as da
import numpy as np
import pytest
from cluster_tools import ccam_cluster, start_worker, until
from resident_tools import assert_fails, blocked, kill, repaired, row_of, scattered

import dask_ccam
from dask_ccam import map_reduce

rng = np.random.default_rng(0)
X, LABELS, W = rng.standard_normal((90, 4)), rng.integers(0, 3, 90), rng.standard_normal(4)


def gradient(x, y, w):
    return x.T @ (np.tanh(x @ w) - y)


def histogram(x, y):
    """One row for each label."""
    return np.stack([np.histogram(x[y == label], bins=5, range=(-3, 3))[0] for label in range(3)])


def partition_keys(*workers):
    return {(w.address, key) for w in workers for key in w.data if key[0].startswith("ccam-partition")}


@ccam_cluster(workers=5)
async def test_any_two_workers_may_be_held_up(c, s, *workers):
    parts = await dask_ccam.replicate(da.from_array(X, chunks=(15, 3)), LABELS, redundancy=2)
    assert len(parts) == 6
    assert row_of(s)["nbytes"] >= 3 * (X.nbytes + LABELS.nbytes)
    placed = partition_keys(*workers)
    for step, pair in enumerate(combinations(workers, 2)):
        async with blocked(*pair):
            total = await c.compute(map_reduce(gradient, parts, args=(W * step,)))
        np.testing.assert_allclose(total, gradient(X, LABELS, W * step))
    assert partition_keys(*workers) == placed


@ccam_cluster(workers=3)
async def test_results_of_every_shape(c, s, *workers):
    parts = await dask_ccam.replicate(X, LABELS)
    for func in (histogram, lambda x, y: len(x), lambda x, y: np.array([np.nan, np.inf, x.sum() * 1j])):
        lazy, expected = map_reduce(func, parts), np.asarray(func(X, LABELS))
        assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(await c.compute(lazy + 0), expected)
    assert await c.compute(map_reduce(lambda x, y: True, parts)) == len(parts)
    assert "any 2 of 3 workers" in parts._repr_html_()
    assert repr(parts) == "Partitions<shapes=[(90, 4), (90,)], k=2, n=3, spare=1, state=healthy>"


@ccam_cluster(workers=3)
async def test_arguments_may_be_lazy(c, s, *workers):
    parts = await dask_ccam.replicate(X, LABELS)
    for w, meta in [
        (da.from_array(W, chunks=3), None),
        (dask.delayed(np.array)(W), W),
        (await c.scatter(W), np.empty(0)),
        (c.submit(np.array, W), float),
        (list(W), None),
    ]:
        total = await c.compute(map_reduce(gradient, parts, args=(w,), meta=meta))
        np.testing.assert_allclose(total, gradient(X, LABELS, W))
    twice = map_reduce(gradient, parts, args=(map_reduce(gradient, parts, args=(W,)),))
    np.testing.assert_allclose(await c.compute(twice), gradient(X, LABELS, gradient(X, LABELS, W)))


@ccam_cluster(workers=6)
async def test_lost_partitions_are_restored(c, s, *workers):
    parts = await dask_ccam.replicate(await scattered(c, X, 15), await scattered(c, LABELS, 45), redundancy=2)
    await kill(s, *workers[:2])
    await repaired(s, n=4, spare=2)
    async with start_worker(s) as newcomer:
        await until(lambda: partition_keys(newcomer))
        await repaired(s, n=5, spare=2)
        await kill(s, *workers[2:4])
        await repaired(s, n=3, spare=2)
        await kill(s, *workers[4:])
        np.testing.assert_array_equal(await c.compute(map_reduce(histogram, parts)), histogram(X, LABELS))


@pytest.mark.parametrize("recomputable", [True, False])
@ccam_cluster(workers=3)
async def test_losing_every_copy(c, s, *workers, recomputable):
    parts = await dask_ccam.replicate(X if recomputable else await scattered(c, X, 30), redundancy=0)
    await until(lambda: len(s.tasks) == 4)
    await kill(s, workers[0])
    future = c.compute(map_reduce(np.sum, parts))
    if recomputable:
        assert await future == pytest.approx(X.sum())
    else:
        await assert_fails(future, RuntimeError, r"lost rows \d+ to \d+ \(0 of 1 blocks left")


@ccam_cluster(workers=4)
async def test_errors(c, s, *workers):
    parts = await dask_ccam.replicate(np.arange(8), redundancy=1)

    def picky(x):
        if 7 in x:
            raise KeyError("seven")
        return 1

    await assert_fails(c.compute(map_reduce(picky, parts)), KeyError, "seven")
    await assert_fails(
        c.compute(map_reduce(lambda x: x, parts)), ValueError, "expected func to return the shape"
    )
    await assert_fails(
        c.compute(map_reduce(lambda x: np.add(x, 1, out=x).sum(), parts)), ValueError, "read-only"
    )
    with pytest.raises(ValueError, match="Pass meta="):
        map_reduce(lambda x: x[3], parts)
    with pytest.raises(TypeError, match="args must be a tuple"):
        map_reduce(np.dot, parts, args=W)
    with pytest.raises(TypeError, match=r"dask_ccam\.replicate"):
        map_reduce(np.sum, X)
    with pytest.raises(ValueError, match="same number of rows"):
        await dask_ccam.replicate(X, LABELS[1:])


Fit = namedtuple("Fit", "loss gradient")


def statistics(x, y, w):
    return {"fit": Fit(np.float32(x.sum()), gradient(x, y, w)), "rows": len(x), 3: (y > 0).sum(keepdims=True)}


@ccam_cluster(workers=3)
async def test_tuples_and_dicts_are_summed_entry_by_entry(c, s, *workers):
    parts = await dask_ccam.replicate(X, LABELS)
    expected = statistics(X, LABELS, W)
    for w, meta in [(W, None), (dask.delayed(W), expected)]:
        total = await c.compute(map_reduce(statistics, parts, args=(w,), meta=meta))
        assert (list(total), type(total["fit"])) == (["fit", "rows", 3], Fit)
        assert (total["rows"], total["rows"].dtype.kind, total["fit"].loss.dtype) == (90, "i", np.float32)
        np.testing.assert_array_equal(total[3], expected[3])
        np.testing.assert_allclose(total["fit"].gradient, expected["fit"].gradient)

    pair = map_reduce(lambda x, y: (x.sum(), x.sum(axis=0)), parts)
    assert "1 sum, 1 coded" in repr(dask_ccam.explain(map_reduce(histogram, parts)))
    _, columns = pair
    np.testing.assert_allclose(await c.compute(columns), X.sum(axis=0))

    for func, error in [
        (lambda x, y: {"any": 1} if x.any() else {"none": 1}, r"the keys \['none'\] for every partition"),
        (lambda x, y: (1, x[:, 0]), r"the shape \(2,\)"),
    ]:
        await assert_fails(c.compute(map_reduce(func, parts)), ValueError, error)
    with pytest.raises(TypeError, match="numbers that can be added"):
        map_reduce(lambda x, y: (1, "one"), parts)
