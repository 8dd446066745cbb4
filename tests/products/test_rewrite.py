import pickle
import subprocess
import sys
import warnings
from collections import namedtuple
from functools import partial

import dask
import dask.array as da
import numpy as np
import pytest
from graph_tools import array, assert_blocks, assert_close, counting, marks, product_layers, quick
from hypothesis import given
from hypothesis import strategies as st

import dask_ccam
from dask_ccam import disable, enable, explain, optimize
from dask_ccam._api import rewrite
from dask_ccam._products.client import recognise
from dask_ccam.testing import lose_blocks

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore::dask.array.PerformanceWarning")

a, b, v = array((12, 8), (4, 4)), array((8, 9), (4, 3), seed=1), array(8, 4, seed=2)
cube, other_cube = array((4, 6, 8), (2, 3, 4), seed=3), array((4, 8, 6), (2, 4, 3), seed=4)


@pytest.fixture(autouse=True)
def rewrite_small_products(monkeypatch):
    monkeypatch.setattr("dask_ccam._api.planning._warned", set())
    with dask.config.set({"ccam.redundancy": 1}):
        yield
    disable()


def xarray_dot(use_opt_einsum):
    xr = pytest.importorskip("xarray")
    if use_opt_einsum:
        pytest.importorskip("opt_einsum")
    with xr.set_options(use_opt_einsum=use_opt_einsum):
        return xr.dot(xr.DataArray(a, dims=["i", "j"]), xr.DataArray(b, dims=["j", "k"]), dim="j").data


PRODUCTS = {
    "operator": lambda: a @ b,
    "np.matmul": lambda: np.matmul(a, b),
    "one inner chunk": lambda: a.rechunk({1: -1}) @ b.rechunk({0: -1}),
    "deep tree": lambda: array((4, 40), (2, 1)) @ array((40, 4), (1, 2)),
    "deep dot": lambda: array((4, 40), (2, 1)).dot(array((40, 4), (1, 2))),
    "misaligned": lambda: a @ b.rechunk(3),
    "numpy operand": lambda: a @ np.ones((8, 3)),
    "matrix vector": lambda: a @ v,
    "vector matrix": lambda: v.dot(b),
    "vector vector": lambda: v.dot(v + 1),
    "chunks computed later": lambda: (x := a[a[:, 0] > -1].compute_chunk_sizes()) @ b + (x.T @ x)[0, 0],
    "stacks": lambda: cube @ other_cube,
    "broadcast": lambda: cube @ b,
    "transposed": lambda: b.T @ a.T,
    "gram": lambda: a.T @ a,
    "dot": lambda: a.dot(b),
    "dot of cubes": lambda: cube.dot(other_cube),
    "tensordot": lambda: da.tensordot(cube, other_cube, axes=((2, 0), (1, 0))),
    "negative axes": lambda: da.tensordot(a, b, axes=(-1, -2)),
    "einsum": lambda: da.einsum("ij,jk->ki", a, b),
    "einsum stack": lambda: da.einsum("sij,sjk->iks", cube, other_cube),
    "einsum of columns": lambda: da.einsum("ij,ij->j", a, a + 1),
    "einsum dtype": lambda: da.einsum("ij,jk", a.astype("f4"), b.astype("f4"), dtype="f8"),
    "int64": lambda: array((6, 6), 2, "i8") @ array((6, 6), 2, "i4"),
    "complex": lambda: da.cov(array((6, 8), (2, 4), "c16")),
    "cov": lambda: da.cov(a),
    "corrcoef": lambda: da.corrcoef(a),
    "chain": lambda: ((a @ b).T + 1).dot(a) @ b,
    "shared": lambda: da.concatenate([a @ b, (a @ b) * 2, a.dot(a.T)], axis=1).cumsum(axis=0)[1:],
    "xarray": partial(xarray_dot, False),
    "xarray opt_einsum": partial(xarray_dot, True),
}


def built_under_enable(build):
    with enable():
        return build()


ROUTES = pytest.mark.parametrize(
    "route", [built_under_enable, lambda build: optimize(build())], ids=["enable", "optimize"]
)


@ROUTES
@pytest.mark.parametrize("name", PRODUCTS)
def test_matches_plain_dask_and_decodes(name, route):
    plain = PRODUCTS[name]()
    with lose_blocks([0]), counting() as counts:
        x = route(PRODUCTS[name])
        assert (x.chunks, x.dtype, type(x._meta)) == (plain.chunks, plain.dtype, type(plain._meta))
        assert_blocks(x, plain.compute())
    assert counts["decoded_blocks"]
    assert len(product_layers(x)) == len(explain(x).products) == len(explain(plain).products)
    assert optimize(x) is x


@ROUTES
def test_svd_compressed(route):
    x = array((40, 30), (10, 10))

    def reconstruction():
        u, s, vt = da.linalg.svd_compressed(x, 4, n_power_iter=1, seed=0)
        return (u * s) @ vt

    expected = reconstruction().compute()
    with lose_blocks([0]), counting() as counts:
        np.testing.assert_allclose(route(reconstruction).compute(scheduler="sync"), expected, atol=1e-9)
    assert counts["decoded_blocks"]


@quick(120)
@given(st.data())
def test_any_two_operand_einsum(data):
    roles = {label: data.draw(st.sampled_from(["left", "right", "stack", "sum"])) for label in "abcd"} | {
        "e": "sum"
    }
    sizes = {label: data.draw(st.sampled_from([(3, 2), (2, 1), (2, 2), (1, 1)])) for label in roles}
    left, right, output = (
        "".join(data.draw(st.permutations([label for label in roles if roles[label] != absent])))
        for absent in ("right", "left", "sum")
    )
    x, y = (array(*zip(*map(sizes.get, labels)), seed=seed) for seed, labels in enumerate((left, right)))
    subscripts = f"{left},{right}->{output}"
    with lose_blocks([0] if data.draw(st.booleans()) else []), enable():
        z = da.einsum(subscripts, x, y)
        assert product_layers(z)
        assert_blocks(z, np.einsum(subscripts, x.compute(), y.compute()))


@pytest.mark.parametrize("subscripts", ["ijk,ijl->kl", "ijk,ilm->jklm", "ijk,ilm->jkml", "ijk,jil->kl"])
def test_symmetry_is_used_only_where_it_holds(subscripts):
    x = array((4, 4, 4), 2)
    with dask.config.set({"ccam.redundancy": 0}), enable():
        z = da.einsum(subscripts, x, x)
    assert product_layers(z)[0].plan.mirrored == (subscripts in ("ijk,ijl->kl", "ijk,ilm->jklm"))
    assert_blocks(z, np.einsum(subscripts, x.compute(), x.compute()))


def test_cov_uses_the_symmetry():
    with dask.config.set({"ccam.redundancy": 0}), enable():
        z = da.cov(a)
    assert product_layers(z)[0].plan.mirrored
    assert_blocks(z, np.cov(a.compute()))


def sparse_product():
    sparse = pytest.importorskip("sparse")
    return a.map_blocks(sparse.COO.from_numpy).dot(b)


REFUSED = {
    "masked": lambda: da.ma.masked_less(a, 0).dot(b),
    "object": lambda: a.astype(object) @ b,
    "unknown": lambda: a[a[:, 0] > 0] @ b,
    "int8": lambda: array((4, 4), 2, "i1") @ array((4, 4), 2, "i1"),
    "bool": lambda: (a > 0).dot(b > 0),
    "sparse": sparse_product,
    "more than two": lambda: da.einsum("ij,jk,j->ik", a, b, v),
    "diagonal": lambda: da.einsum("ii,ik->k", a[:8], b),
    "only one operand": lambda: da.einsum("ij,jk->k", a, b),
    "differ in length": lambda: da.ones((2, 1)) @ da.ones((4, 3), chunks=1),
    "narrows": lambda: da.einsum("ij,jk", a, b, dtype="f4", casting="same_kind"),
}


@ROUTES
@pytest.mark.parametrize("reason", REFUSED)
def test_refusals(reason, route):
    x = route(REFUSED[reason])
    assert not product_layers(x)
    (summary,) = explain(x).products
    assert reason in summary.reason
    with dask.config.set({"ccam.strict": True}), pytest.raises(ValueError, match=f"strict.*{reason}"):
        route(REFUSED[reason])


@ROUTES
@pytest.mark.parametrize(
    "build",
    [
        lambda: (a + 1).sum(axis=0)[1:],
        lambda: da.tensordot(a, b, 0).sum(axis=1),
        lambda: da.einsum("ij,ij->ij", a, a).sum(axis=1),
        lambda: da.einsum("ij->i", a),
    ],
)
def test_other_sums_are_not_products(build, route):
    with dask.config.set({"ccam.strict": True}):
        assert route(build).name == build().name
    assert not explain(build()).products


@ROUTES
def test_small_products_stay_unless_redundancy_is_set(route):
    large = da.ones((400, 400), chunks=200)
    with dask.config.set({"ccam.redundancy": "auto", "ccam.strict": True}):
        assert route(lambda: a @ b).name == (a @ b).name
        assert "too small" in explain(a @ b).products[0].reason
        assert product_layers(route(lambda: large @ large))


@ROUTES
@pytest.mark.parametrize("off", [False, "false"])
def test_ccam_enabled_false(route, off):
    with dask.config.set({"ccam.enabled": off}):
        assert route(lambda: a @ b).name == (a @ b).name


def test_all_three_ways_give_one_product():
    assert optimize(a @ b).name == built_under_enable(lambda: a @ b).name == dask_ccam.matmul(a, b).name


def test_optimize_renames_exactly_what_is_downstream():
    before = a + 1
    scale = dask.delayed(np.max)(before @ b)
    x = dask_ccam.matmul((before @ b).rechunk(5), v[:1].repeat(9)).map_blocks(np.multiply, scale, dtype=float)
    plain = dict(x.dask)
    y = optimize(x)
    assert y.name == optimize(x).name
    assert_close(y.compute(), x.compute())
    assert dict(x.dask) == plain
    assert set(before.dask) <= set(y.dask)
    assert not any(str(key).startswith(("('rechunk", "('multiply")) for key in set(y.dask) & set(plain))


def assigned(x):
    x[1:3] = x[:2] + 1
    return x


DOWNSTREAM = {
    "overlap": lambda x: x.map_overlap(lambda block: np.roll(block, 1, 0), depth=1, boundary="reflect"),
    "reshape": lambda x: x.reshape(3, 4, 9).argmax(axis=1),
    "take": lambda x: x[[7, 1, 1, 4]] + a[[7, 1, 1, 4]][:, :1],
    "vindex": lambda x: x.vindex[[0, 5], [8, 2]],
    "mask": lambda x: x[x > 0],
    "svd": lambda x: da.linalg.svd(x[:, :3])[1],
    "cholesky": lambda x: da.linalg.cholesky(x.T @ x + da.eye(9, chunks=3)),
    "histogram": lambda x: da.histogram(x, bins=4, range=(x.min() - 1, x.max() + 1))[0],
    "block_id": lambda x: x.map_blocks(lambda block, block_id=None: block + block_id[0], dtype=float),
    "assignment": assigned,
    "pad": lambda x: da.pad(x, 1, mode="mean"),
    "percentile": lambda x: da.percentile(x.ravel(), [50]),
    "random": lambda x: da.random.default_rng(0).normal(x, 1, size=x.shape, chunks=x.chunks),
}


@pytest.mark.parametrize("name", DOWNSTREAM)
def test_optimize_keeps_whatever_follows(name):
    x = DOWNSTREAM[name](a @ b)
    y = optimize(x)
    assert y.name != x.name
    assert all(product.rewritten for product in explain(y).products)
    for optimize_graph in (True, False):
        assert_close(y.compute(optimize_graph=optimize_graph), x.compute())


def test_optimize_renames_delayed_steps():
    first = (a @ b).to_delayed(optimize_graph=False)[0, 0]
    x = da.from_delayed(dask.delayed(np.negative)(first), (4, 3), float)
    with lose_blocks([0]), counting() as counts:
        y = optimize(x)
        assert_close(y.compute(scheduler="sync"), x.compute())
    assert counts["decoded_blocks"] == 1
    assert set(x.dask) & set(y.dask) == {*a.dask, *b.dask}


def test_optimize_leaves_a_product_before_a_p2p_rechunk():
    x = (a @ b).rechunk((12, 1), method="p2p")
    y = optimize(x)
    assert (y.name, set(y.dask)) == (x.name, set(x.dask))
    assert "P2P" in explain(x).products[0].reason
    assert [(product.rewritten, product.rescue) for product in explain(y).products] == [(False, True)]


@ROUTES
def test_annotations_and_laziness(route):
    def build():
        with dask.annotate(retries=2):
            product = a.dot(v)
        with dask.annotate(retries=5):
            return product + 1

    with dask.config.set(scheduler=lambda *args, **kwargs: pytest.fail("computed eagerly")):
        x = route(build)
    notes = {
        name.split("-")[name.startswith("ccam")]: layer.annotations for name, layer in x.dask.layers.items()
    }
    two = {"retries": 2}
    assert notes == {"array": None, "fold": two, "product": two, "unfold": two, "add": {"retries": 5}}


def test_optimize_takes_xarray_and_rejects_the_rest():
    xr = pytest.importorskip("xarray")
    x = optimize(xr.DataArray(a @ b, dims=["i", "k"], attrs={"unit": "m"}))
    assert product_layers(x.data)
    assert x.attrs == {"unit": "m"}
    with pytest.raises(TypeError, match="Dask array"):
        optimize(np.ones(3))


def test_optimize_and_explain_take_several_arrays():
    xr = pytest.importorskip("xarray")
    z, numbers = a @ b, np.arange(12)
    dataset = xr.Dataset(
        {"z": (("i", "k"), z, {"unit": "m"}), "w": (("i", "k"), z + 1), "n": ("i", numbers)},
        coords={"i": numbers, "c": ("i", a @ v)},
    )
    optimized = optimize(dataset)
    assert [len(product_layers(optimized[name].data)) for name in "zwc"] == [1, 1, 1]
    assert not any(product.rewritten for product in explain(dataset).products)
    assert [product.coded for product in explain(optimized).products] == [True, True]
    xr.testing.assert_allclose(optimized.compute(), dataset.compute())
    assert optimized.z.attrs == {"unit": "m"}
    assert optimize(optimized) is optimized

    Pair = namedtuple("Pair", "first second")
    (first, [second, other]), rest = result = optimize(Pair((z, [z + 1, numbers]), {"z": z}))
    assert (type(result), type(result.first), type(result.first[1])) == (Pair, tuple, list)
    assert product_layers(first)[0].name == product_layers(second)[0].name == rest["z"].name
    assert other is numbers
    assert len(explain(result).products) == 1


def test_enable_nests_and_restores_the_config():
    before = pickle.dumps(dask.config.config)
    with enable():
        with enable():
            pass
        assert product_layers(a @ b)
        dask.config.serialize(dask.config.config)
        assert not list(dask.config.merge(dask.config.config)["array_plugins"])
    assert not product_layers(a @ b)
    enable()
    enable()
    assert product_layers(a @ b)
    disable()
    assert not product_layers(a @ b)
    assert pickle.loads(before) == dask.config.config


def test_the_users_plugins_and_optimizer_are_kept():
    seen, optimized = [], []

    def plugin(x):
        seen.append(x.name)

    def optimizer(graph, keys):
        optimized.append(marks(graph))
        return graph

    with dask.config.set(array_plugins=[plugin], array_optimize=optimizer):
        with enable():
            x = a @ b
        assert seen.count(x.name) == 1
        assert dask.config.get("array_plugins") == [plugin]
        assert_close(x.compute(), np.asarray(a) @ np.asarray(b))
    assert optimized[0]


@ROUTES
def test_a_failure_gives_one_warning_and_plain_dask(route, monkeypatch):
    monkeypatch.setattr("dask_ccam._products.client.rewrite.add_contraction", lambda *args: 1 / 0)
    with pytest.warns(UserWarning, match="ZeroDivisionError") as caught:
        names = [route(lambda: a @ b).name for _ in range(2)]
    assert len(caught) == 1
    assert names == [(a @ b).name] * 2


@ROUTES
def test_an_unknown_layout_gives_one_warning_and_plain_dask(route, monkeypatch, request):
    monkeypatch.delitem(recognise.PRODUCT_FUNCTIONS, ("dask.array.routines", "_matmul"))
    rewrite._layout_error.cache_clear()
    request.addfinalizer(rewrite._layout_error.cache_clear)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        names = [route(lambda: a.dot(b)).name for _ in range(2)]
    assert ["unknown way" in str(warning.message) for warning in caught] == [True]
    assert names == [a.dot(b).name] * 2


def test_expression_arrays():
    script = """
import dask, warnings
dask.config.set({"array.query-planning": True})
import dask.array as da, dask_ccam
x = da.ones((4, 4), chunks=2) + 1
assert dask_ccam.optimize(x) is x
assert "expression array" in repr(dask_ccam.explain(x))
assert ((dask_ccam.matmul(x, x) + x).compute() == 18).all()
for product in (lambda: x @ x, lambda: da.tensordot(x, x), lambda: da.einsum("ij,jk", x, x)):
    try:
        product()
    except NotImplementedError:
        continue
    raise AssertionError("expression arrays have products now, which the rewrite should learn")
with warnings.catch_warnings(record=True) as caught:
    dask_ccam.enable()
assert len(caught) == 1
"""
    subprocess.run([sys.executable, "-c", script], check=True)
