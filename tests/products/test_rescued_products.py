"""Products that stay Dask's own are still rescued."""

import dask
import dask.array as da
import numpy as np
import pytest
from cluster_tools import ccam_cluster, process_cluster
from dask.graph_manipulation import clone
from graph_tools import array, assert_close, marks, optimized_tasks, product_layers

from dask_ccam import enable, explain, optimize
from dask_ccam.testing import freeze

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore::dask.array.PerformanceWarning")

a, b, v = array((12, 8), (4, 4)), array((8, 9), (4, 3), seed=1), array(8, 4, seed=2)
large = da.ones((400, 400), chunks=200)


def scipy_product():
    sparse = pytest.importorskip("scipy.sparse")
    x = a.map_blocks(sparse.csr_matrix, meta=sparse.csr_matrix((0, 0)))
    return da.tensordot(x, b, 1)


LEFT_TO_DASK = {
    "small": lambda: a @ b,
    "one inner chunk": lambda: a.rechunk({1: -1}) @ b.rechunk({0: -1}),
    "scalar": lambda: v.dot(v),
    "deep tree": lambda: array((4, 40), (2, 1)).dot(array((40, 4), (1, 2))),
    "int8": lambda: array((4, 4), 2, "i1") @ array((4, 4), 2, "i1"),
    "masked": lambda: da.ma.masked_less(a, 0).dot(b),
    "object": lambda: a.astype(object) @ b,
    "scipy": scipy_product,
    "unknown chunks": lambda: a[a[:, 0] > 0] @ b,
    "three operands": lambda: da.einsum("ij,jk,j->ik", a, b, v),
    "summed on one side": lambda: da.einsum("ij,j->", a, v),
}


def built_under_enable(build):
    with enable():
        return build()


ROUTES = pytest.mark.parametrize(
    "route", [built_under_enable, lambda build: optimize(build())], ids=["enable", "optimize"]
)


@ROUTES
@pytest.mark.parametrize("name", LEFT_TO_DASK)
def test_marks_change_no_key_and_no_bit(name, route):
    plain, x = LEFT_TO_DASK[name](), route(LEFT_TO_DASK[name])
    assert (x.name, set(x.dask)) == (plain.name, set(plain.dask))
    assert len(marks(optimized_tasks(x + 1))) == x.npartitions
    assert not marks(plain.dask)
    np.testing.assert_array_equal(x.compute(), plain.compute(), strict=True)
    assert [(product.coded, product.rescue) for product in explain(x).products] == [(False, True)]
    assert [(product.coded, product.rescue) for product in explain(plain).products] == [(False, False)]
    assert "rescued           yes" in repr(explain(x))
    assert optimize(x) is x


@ROUTES
@pytest.mark.parametrize("key", ["ccam.rescue", "ccam.enabled"])
def test_no_marks_without_rescue(route, key):
    with dask.config.set({key: False}):
        assert not marks(route(lambda: a @ b).dask)


@ROUTES
def test_a_marked_product_after_a_rewritten_one(route):
    def build():
        return (large @ large)[:12, :8].rechunk(4) @ b + 1

    x = route(build)
    assert sorted((product.rewritten, product.rescue) for product in explain(x).products) == [
        (False, True),
        (True, True),
    ]
    assert optimize(x) is x
    assert not any(name in build().dask.layers for name in x.dask.dependencies[x.name])
    assert_close(x.compute(), build().compute())


def test_a_marked_product_can_still_be_rewritten_or_cloned():
    x = optimize(a @ b)
    with dask.config.set({"ccam.redundancy": 1}):
        rewritten = optimize(x)
    assert product_layers(rewritten)
    assert len(explain(rewritten).products) == 1
    assert_close(rewritten.compute(), x.compute())
    assert_close(clone(x).compute(), x.compute())


@ROUTES
def test_annotations_stay(route):
    def build():
        with dask.annotate(retries=2):
            return a @ b

    x = route(build)
    assert x.dask.layers[x.name].annotations == {"retries": 2}


@ccam_cluster(workers=2)
async def test_the_plain_product_may_be_on_the_scheduler_already(c, s, *workers):
    plain = await c.persist(a @ b)
    assert_close(await c.compute(optimize(a @ b) + 1), await c.compute(plain + 1))


def test_small_products_do_not_wait_for_a_frozen_worker():
    xr = pytest.importorskip("xarray")
    rng = da.random.default_rng(0)
    tall, digits = rng.random((900, 32), chunks=(100, 32)), rng.random((1797, 64), chunks=(300, 64))
    field = xr.DataArray(rng.random((6, 12, 12), chunks=(2, 4, 6)), dims=["t", "y", "x"])
    weights = xr.DataArray(np.linspace(1, 2, 12), dims=["y"])

    def workloads():
        return [
            tall.T @ tall,
            da.linalg.svd_compressed(digits, 5, seed=0)[1],
            field.weighted(weights).mean(("y", "x")).data,
        ]

    expected = dask.compute(*workloads(), scheduler="sync")
    with process_cluster(workers=3) as client:
        for x, values in zip(built_under_enable(workloads), expected):
            assert not product_layers(x)
            # The worker stays frozen for longer than the result is waited for.
            with freeze(client, 0):
                future = client.compute(x)
                np.testing.assert_allclose(future.result(timeout=60), values, atol=1e-9)
            del future
