"""A CodedArray behaves like an array: products stay coded, and the rest is lazy."""

import json

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from cluster_tools import LOOPBACK, ccam_cluster, totals, until
from distributed import Client
from holding import frozen
from resident_tools import assert_fails, blocked, kill, repaired, row_of, sample
from scipy.optimize import minimize
from scipy.sparse.linalg import lsqr

import dask_ccam
from dask_ccam._protocol.marks import find_marked

rng = np.random.default_rng(0)
a, v, y = rng.standard_normal((40, 6)), rng.standard_normal(6), rng.standard_normal(40)


def coded_products(array):
    return [product for product in dask_ccam.explain(array).to_dict()["products"] if product["coded"]]


def rescues(array):
    return {task.mark.terms.rescue for spec in array.dask.values() if (task := find_marked(spec))}


@ccam_cluster(workers=3)
async def test_all_but_products_is_lazy_on_the_blocks(c, s, *workers):
    A = await dask_ccam.encode(a, redundancy=1)
    assert (len(A), A.size, A.nbytes, len(A.T), A.itemsize) == (40, 240, 1920, 6, 8)
    assert (np.shape(A), np.ndim(A), np.size(A, 1), np.iscomplexobj(A)) == ((40, 6), 2, 6, False)
    forms = [
        lambda m: m[:5],
        lambda m: m.T[2, ::3],
        lambda m: m[m > 1].sum(),
        lambda m: m.sum(),
        lambda m: m.mean(axis=0),
        lambda m: m.astype("f4"),
        lambda m: 2 * m,
        lambda m: -m,
        lambda m: m - m.mean(axis=0),
        lambda m: v - m,
        lambda m: da.from_array(a, chunks=7) / m,
        lambda m: m.dot(2),
        lambda m: m.dot(np.ones((2, 6, 3))),
        lambda m: np.mean(m, axis=0),
        lambda m: np.max(m),
        lambda m: np.exp(m),
        lambda m: np.linalg.norm(m),
        lambda m: np.concatenate([m, a]),
        lambda m: np.where(m > 0, m, 0),
        lambda m: da.asarray(m),
    ]
    lazies = [form(A) for form in forms]
    assert all(isinstance(lazy, da.Array) for lazy in lazies)
    async with blocked(workers[0]):
        await c.compute(A.to_dask())
    for form, value in zip(forms, await c.gather(c.compute(lazies))):
        np.testing.assert_allclose(value, dask.compute(form(a), scheduler="sync")[0], rtol=1e-6)

    with pytest.raises(TypeError, match=r"numpy\.linalg\.pinv.*np\.asarray"):
        np.linalg.pinv(A)
    with pytest.raises(TypeError, match="read-only"):
        A += 1
    with pytest.raises(TypeError):
        A[0] = 1
    with pytest.raises(ValueError, match="ambiguous"):
        bool(A)
    with pytest.raises(AttributeError, match="colour"):
        _ = A.colour


@ccam_cluster(workers=3)
async def test_every_spelling_of_a_product_is_coded(c, s, *workers):
    z = a + 1j * a[::-1]
    Z = await dask_ccam.encode(z, redundancy=1)
    for form in [
        lambda m: m.dot(v),
        lambda m: np.dot(m, v),
        lambda m: np.dot(y, m),
        lambda m: np.transpose(m) @ y,
        lambda m: m.transpose(0, 1) @ v,
        lambda m: np.conj(m) @ (v + 2j),
        lambda m: (y - 1j) @ m.conj(),
        lambda m: m.conj().T @ (y + 3j),
    ]:
        lazy = form(Z)
        (product,) = coded_products(lazy)
        assert [product[fact] for fact in ("k", "n", "losses_tolerated", "rescue")] == [2, 3, 1, True]
        np.testing.assert_allclose(await c.compute(lazy), form(z), atol=1e-12)
    np.testing.assert_array_equal(await c.compute(Z.H.to_dask()), z.conj().T)
    explanation = dask_ccam.explain((Z @ v).sum())
    assert "1 product, 1 coded" in repr(explanation) and "k = 2, n = 3" in repr(explanation)
    json.dumps(explanation.to_dict())


def loss_and_gradient(x, y, w):
    return ((x @ w - y) ** 2).sum(), 2 * x.T @ (x @ w - y)


def test_scipy_needs_no_wrapper():
    with Client(n_workers=3, threads_per_worker=1, processes=False, protocol="tcp", **LOOPBACK):
        A = dask_ccam.encode(a, redundancy=1)
        np.testing.assert_array_equal(np.asarray(A), a)
        np.testing.assert_array_equal(A.T.compute(), a.T)
        np.testing.assert_allclose(A.matmat(np.eye(6)), a, atol=1e-12)
        np.testing.assert_allclose(lsqr(A, a @ v)[0], v, atol=1e-5)

        parts = dask_ccam.replicate(a, a @ v)
        step = lambda w: dask_ccam.map_reduce(loss_and_gradient, parts, args=(w,)).compute()  # noqa: E731
        np.testing.assert_allclose(minimize(step, np.zeros(6), jac=True, method="L-BFGS-B").x, v, atol=1e-3)


@ccam_cluster(workers=3)
async def test_masks_are_never_dropped(c, s, *workers):
    masked = np.ma.masked_greater([[1, 9e36, 2], [3, 4, 5]], 10)
    disguised = da.from_delayed(dask.delayed(masked), (2, 3), meta=np.empty((0, 0)))
    A = await dask_ccam.encode(masked.filled(0))
    np.testing.assert_allclose(await c.compute(A @ np.ones(3)), [3, 12])
    for bad in (masked, list(masked), da.from_array(masked, chunks=1), disguised):
        with pytest.raises(TypeError, match=r"masked.*filled"):
            await dask_ccam.encode(bad)
    for bad in (masked.T, list(masked.T)):
        with pytest.raises(TypeError, match=r"masked.*filled"):
            A @ bad
    await assert_fails(c.compute(A @ disguised.T), TypeError, "masked.*filled")


@pytest.mark.parametrize("function", [dask_ccam.encode, dask_ccam.replicate])
@ccam_cluster(workers=1, install=False)
async def test_a_bad_client_is_named(c, s, *workers, function):
    with pytest.raises(TypeError, match=r"client must be a distributed\.Client, not str"):
        function(a, client="a")
    async with Client(s.address, asynchronous=True, set_as_default=False) as closed:
        pass
    with pytest.raises(ValueError, match="this one is closed"):
        function(a, client=closed)
    with pytest.raises(ValueError, match=r"2-D.*\(6,\).*x\[:, None\]"):
        dask_ccam.encode(v)


@pytest.mark.parametrize("setting", [{"ccam.rescue": False}, {"ccam.enabled": "False"}])
@ccam_cluster(workers=3)
async def test_rescue_can_be_turned_off(c, s, *workers, setting):
    A, parts = await dask_ccam.encode(a, redundancy=1), await dask_ccam.replicate(a)
    build = lambda: [A @ v, A.to_dask(), dask_ccam.map_reduce(np.sum, parts)]  # noqa: E731
    with dask.config.set(setting):
        without = build()
    for off, on, expected in zip(without, build(), [a @ v, a, a.sum()]):
        assert (rescues(off), rescues(on)) == ({False}, {True})
        assert off.name != on.name
        np.testing.assert_allclose(await c.compute(off), expected, atol=1e-12)


@ccam_cluster(workers=2, install=False, config={"ccam.enabled": False})
async def test_while_disabled_data_is_only_persisted(c, s, *workers):
    small = sample(rng, (40, 6), "i1")
    A = await dask_ccam.encode(small, redundancy=5)
    assert "ccam" not in s.plugins
    np.testing.assert_array_equal(await c.compute(A @ small[0]), small @ small[0])
    np.testing.assert_allclose(await c.compute(y @ A), y @ small)
    np.testing.assert_array_equal(await c.compute(A[:3]), small[:3])
    assert not coded_products(A @ v) and "ccam.enabled was false" in repr(A)

    parts = await dask_ccam.replicate(da.from_array(a, chunks=2), y)
    total = await c.compute(dask_ccam.map_reduce(loss_and_gradient, parts, args=(da.from_array(v, 2),)))
    for found, expected in zip(total, loss_and_gradient(a, y, v), strict=True):
        np.testing.assert_allclose(found, expected)
    assert "ccam.enabled was false" in parts._repr_html_()
    with pytest.raises(ZeroDivisionError):
        await dask_ccam.encode(da.ones((4, 4)).map_blocks(lambda block: 1 // 0, meta=np.empty((0, 0))))


@pytest.mark.parametrize(
    "dtype, given",
    [
        ("f8", scipy.sparse.coo_matrix),
        ("c8", lambda m: da.from_array(m.tocsc(), chunks=(25, 20), asarray=False)),
        ("i1", lambda m: da.from_array(m.toarray(), chunks=(7, 30)).map_blocks(scipy.sparse.csr_matrix)),
        ("?", scipy.sparse.lil_array),
    ],
)
@ccam_cluster(workers=4)
async def test_sparse_matrices(c, s, *workers, dtype, given):
    dense = sample(rng, (60, 30), dtype) * (rng.random((60, 30)) < 0.1)
    x, w = sample(rng, (30, 2), dtype), sample(rng, 60, dtype)
    A = await dask_ccam.encode(given(scipy.sparse.csr_array(dense)), redundancy=1)
    await c.compute(w @ A)
    async with blocked(workers[0]):
        for lazy, expected in [(A @ x, dense @ x), (w @ A, w @ dense)]:
            value = await c.compute(lazy)
            assert (type(value), value.dtype) == (np.ndarray, expected.dtype)
            np.testing.assert_allclose(value, expected, atol=1e-5)
    await kill(s, workers[1])
    await repaired(s, n=2, spare=1)
    stored = await c.compute(A.H.to_dask())
    np.testing.assert_array_equal(stored.toarray(), dense.conj().T)


@ccam_cluster(workers=3)
async def test_a_sparse_matrix_stays_sparse(c, s, *workers):
    size = 200_000  # 320 GB if it were dense
    A = await dask_ccam.encode(scipy.sparse.eye_array(size) * 2, redundancy=1)
    assert 2 * 12 * size <= row_of(s)["nbytes"] <= 2 * 25 * size
    with frozen(workers[0]):
        np.testing.assert_array_equal(await c.compute(A @ np.arange(size, dtype=float)), 2 * np.arange(size))
    await until(lambda: totals(s)["workers"][workers[0].address]["state"] == "healthy")
    assert (await c.compute(A.to_dask())).nnz == size
