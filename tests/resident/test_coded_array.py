"""A CodedArray on a calm cluster."""

import asyncio
import gc
import pickle
from unittest import mock

import dask
import dask.array as da
import numpy as np
import pytest
from cluster_tools import ccam_cluster, totals, until
from resident_tools import assert_fails, assert_guarantee, blocked, blocks_on, row_of, sample

import dask_ccam
from dask_ccam._codes import CODE_NAMES
from dask_ccam._resident.scheduler.placeholders import Placeholders

SMALL_STRIPES = {"array.chunk-size": "8 KiB"}


@ccam_cluster(workers=5, config=SMALL_STRIPES)
async def test_every_form_of_product(c, s, *workers):
    rng = np.random.default_rng(0)
    a = rng.standard_normal((150, 31))
    A = await dask_ccam.encode(da.from_array(a, chunks=((70, 0, 3, 77), (20, 11))), redundancy=2)
    assert (A.shape, A.T.shape, A.dtype, A.ndim) == ((150, 31), (31, 150), a.dtype, 2)
    for wrap in (np.asarray, lambda x: da.from_array(x, chunks=(70, 20)[: x.ndim])):
        for columns in ((), (4,)):
            x, y = rng.standard_normal((31, *columns)), rng.standard_normal((150, *columns))
            for lazy, expected in [
                (A @ wrap(x), a @ x),
                (wrap(y.T) @ A, y.T @ a),
                (A.T @ wrap(y), a.T @ y),
                (wrap(x.T) @ A.T, x.T @ a.T),
                (dask_ccam.matmul(A, wrap(x)), a @ x),
                (np.matmul(wrap(y.T), A), y.T @ a),
            ]:
                assert isinstance(lazy, da.Array)
                assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
                np.testing.assert_allclose(await c.compute(lazy), expected, atol=1e-11)
    np.testing.assert_allclose(await c.compute(A.T @ (A @ x) + 1), a.T @ (a @ x) + 1, atol=1e-9)
    np.testing.assert_allclose(await c.compute((A @ x)[140:, 3]), (a @ x)[140:, 3], atol=1e-11)
    np.testing.assert_array_equal(await c.compute(A.T.to_dask()), a.T)
    assert (await c.compute(A @ np.empty((31, 0)))).shape == (150, 0)


@pytest.mark.parametrize(
    "left, right, dtype",
    [
        ("i8", "i8", None),
        ("i1", "i1", None),
        ("i1", "i8", None),
        ("u2", "f8", None),
        ("?", "?", None),
        ("f2", "f2", None),
        ("f4", "f8", None),
        ("f8", "f8", "f4"),
        ("f8", "c16", None),
        ("c8", "f4", None),
        (">f8", ">i4", None),
    ],
)
@ccam_cluster(workers=5)
async def test_types_follow_numpy_with_two_workers_held_up(c, s, *workers, left, right, dtype):
    rng = np.random.default_rng(1)
    a, x = (
        sample(rng, shape, np.dtype(t).newbyteorder("=")).astype(t)
        for shape, t in [((40, 30), left), ((30, 3), right)]
    )
    if left == "?":
        a &= rng.random(a.shape) < 0.05
    A = await dask_ccam.encode(a, redundancy=2)
    await c.compute(dask_ccam.matmul(A, x, dtype=dtype))
    before = totals(s)["decoded_blocks"]
    # The first addresses get the plain pieces.
    async with blocked(*sorted(workers, key=lambda worker: worker.address)[:2]):
        result = await c.compute(dask_ccam.matmul(A, x, dtype=dtype))
        np.testing.assert_array_equal(await c.compute(A.to_dask()), a)
    assert_guarantee(result, a.astype(result.dtype), x.astype(result.dtype))
    assert result.dtype == np.matmul(a, x, dtype=dtype).dtype
    await until(lambda: totals(s)["decoded_blocks"] > before)


@pytest.mark.parametrize("code", [name for name in CODE_NAMES if name != "rkrp-nonsystematic"])
@ccam_cluster(workers=5)
async def test_a_code_answers_without_any_one_worker(c, s, *workers, code):
    rng = np.random.default_rng(2)
    a, x = rng.random((40, 30)), rng.random((30, 2))
    A = await dask_ccam.encode(a, code=code, redundancy=1)
    assert all(worker.data for worker in workers)
    for worker in workers:
        async with blocked(worker):
            assert_guarantee(await c.compute(A @ x), a, x)
            np.testing.assert_array_equal(await c.compute(A.to_dask()), a)


@pytest.mark.parametrize("lost", range(5))
@ccam_cluster(workers=5)
async def test_the_nonsystematic_code_answers_without_any_one_straggler(c, s, *workers, lost):
    """The guard refuses one of these bases, and stand-ins avoid only a worker that is known to straggle."""
    rng = np.random.default_rng(2)
    a, x = rng.random((40, 30)), rng.random((30, 2))
    A = await dask_ccam.encode(a, code="rkrp-nonsystematic", redundancy=1)
    straggler = next(w for w in workers for key in blocks_on(w) if w.data[key].index == lost)
    s.handle_worker_status_change("paused", straggler.address, "test")
    async with blocked(straggler):
        assert_guarantee(await c.compute(A @ x), a, x)
        np.testing.assert_array_equal(await c.compute(A.to_dask()), a)


@ccam_cluster(workers=3)
async def test_a_product_can_be_forgotten_and_asked_for_again_between_two_ticks(c, s, *workers):
    a = np.arange(60).reshape(12, 5)
    lazy = (await dask_ccam.encode(a, redundancy=1)) @ a[0]
    with mock.patch.object(Placeholders, "tick"):
        for _ in range(2):
            np.testing.assert_array_equal(await c.compute(lazy), a @ a[0])
            await until(lambda: (lazy.name, 0) not in s.tasks)


@ccam_cluster(workers=4)
async def test_the_transposed_encoding_is_made_when_first_needed(c, s, *workers):
    a = np.random.default_rng(3).random((300, 300))
    A = await dask_ccam.encode(a, redundancy=1)
    before = row_of(s)["nbytes"]
    lazy = A.T @ a[0]
    await c.compute(A @ a[0])
    assert row_of(s)["nbytes"] == before
    await c.compute(lazy)
    assert row_of(s)["nbytes"] == pytest.approx(2 * before, rel=0.05)


@ccam_cluster(workers=3)
async def test_blocks_live_as_long_as_anything_can_use_them(c, s, *workers):
    a = np.arange(60.0).reshape(12, 5)
    lazy = (await dask_ccam.encode(a, redundancy=1)) @ a[0]
    gc.collect()
    await asyncio.sleep(0.7)
    async with blocked(*workers):
        future = c.compute(lazy)
        del lazy
        await asyncio.sleep(0.7)
    np.testing.assert_allclose(await future, a @ a[0])
    await until(lambda: not totals(s)["residents"] and sum(len(w.data) for w in workers) == 1)


@ccam_cluster(workers=3)
async def test_a_closed_client_frees_its_blocks(c, s, *workers):
    async with type(c)(s.address, asynchronous=True, set_as_default=False) as other:
        A = await dask_ccam.encode(np.ones((6, 6)), redundancy=1, client=other)
        lazy = A @ np.ones(6)
    await until(lambda: not s.tasks)
    assert "released" in repr(A)
    await assert_fails(c.compute(lazy), RuntimeError, "not on this cluster")


@ccam_cluster(workers=3)
async def test_a_later_change_to_x_does_not_reach_the_product(c, s, *workers):
    A, x = await dask_ccam.encode(np.ones((6, 4))), np.ones(4)
    lazy = A @ x
    x[:] = 0
    np.testing.assert_allclose(await c.compute(lazy), 4)


@ccam_cluster(workers=4)
async def test_reprs_show_the_layout(c, s, *workers):
    A = await dask_ccam.encode(np.ones((60, 4)), redundancy=1)
    assert repr(A) == "CodedArray<shape=(60, 4), dtype=float64, code=rkrp, k=3, n=4, spare=1, state=healthy>"
    html = A._repr_html_()
    assert "any 3 of 4 workers" in html and "1 worker<" in html
    assert all(worker.address in html for worker in workers)


@ccam_cluster(workers=2)
async def test_progress_is_shown_in_a_terminal(c, s, *workers, capsys, monkeypatch):
    monkeypatch.setattr("dask_ccam._resident.client.progress._QUIET_SECONDS", 0)
    await dask_ccam.encode(np.ones((6, 4)))
    assert not capsys.readouterr().out
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    await dask_ccam.encode(np.ones((6, 4)))
    assert f"\rEncoding [{'#' * 30}] 1/1" in capsys.readouterr().out


@ccam_cluster(workers=2)
async def test_an_error_in_the_source_reaches_the_caller(c, s, *workers):
    broken = da.ones((8, 4), chunks=2).map_blocks(lambda block: 1 // 0, meta=np.empty((0, 0)))
    with pytest.raises(ZeroDivisionError):
        await dask_ccam.encode(broken)
    with pytest.raises(ValueError, match="declared sizes"):
        await dask_ccam.encode(da.from_delayed(dask.delayed(np.ones)((8, 3)), (8, 4), float))


@ccam_cluster(workers=2)
async def test_bad_input_is_refused(c, s, *workers):
    square = np.ones((4, 4))
    for bad, error, match in [
        (np.ones(4), ValueError, "matrix"),
        (np.ones((0, 4)), ValueError, "matrix"),
        (square.astype(object), TypeError, "object"),
        (np.ma.masked_less(square, 0), TypeError, "unmasked"),
        (da.ones((4, 4))[da.ones(4) > 0], ValueError, "unknown size"),
    ]:
        with pytest.raises(error, match=match):
            await dask_ccam.encode(bad)
    with pytest.raises(ValueError, match="at least 3 workers"):
        await dask_ccam.encode(square, redundancy=2)
    with pytest.raises(ValueError, match="code must be"):
        await dask_ccam.encode(square, code="turbo")
    with dask.config.set({"ccam.repair-delay": "soon"}), pytest.raises(ValueError, match="repair-delay"):
        await dask_ccam.encode(square)
    A = await dask_ccam.encode(square)
    with pytest.raises(ValueError, match="inner dimensions are 4 and 5"):
        A @ np.ones(5)
    with pytest.raises(ValueError, match="vectors and matrices"):
        A @ np.ones((4, 4, 4))
    with pytest.raises(TypeError, match="pickled"):
        pickle.dumps(A)
    with pytest.raises(RuntimeError, match="cluster that holds it"):
        (A @ square).compute(scheduler="sync")


def test_a_client_is_needed():
    with pytest.raises(ValueError, match="Client"):
        dask_ccam.encode(np.ones((4, 4)))
    with pytest.raises(ValueError, match="Client"):
        dask_ccam.replicate(np.ones((4, 4)))
