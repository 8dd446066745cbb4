import pickle
import subprocess
import sys
from collections import Counter

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.sparse
from dask.array.utils import assert_eq
from dask.callbacks import Callback
from dask.graph_manipulation import bind, clone
from dask.utils import key_split
from graph_tools import (
    array,
    assert_blocks,
    assert_close,
    chunked,
    counting,
    marks,
    optimized_tasks,
    plan_of,
    product_layers,
    values,
)

from dask_ccam import matmul
from dask_ccam._codes import CODE_NAMES
from dask_ccam.testing import lose_blocks


@pytest.fixture
def a():
    return array((12, 8), (3, 2))


@pytest.fixture
def b():
    return array((8, 12), (2, 3), seed=1)


def prefixes(keys):
    return Counter(map(key_split, keys))


class Ran(Callback):
    def _start(self, graph):
        self.keys = []

    def _pretask(self, key, graph, state):
        self.keys.append(key)


@pytest.mark.parametrize(
    ("left", "right", "message"),
    [
        ((2, 1), (4, 3), "inner dimensions are 1 and 4"),
        ((3,), (4,), "inner dimensions are 3 and 4"),
        ((2, 3, 4), (3, 4, 5), "do not broadcast"),
        ((), (3,), "scalars"),
    ],
)
def test_bad_shapes_raise_when_built(left, right, message):
    with pytest.raises(ValueError, match=message):
        matmul(da.ones(left, chunks=1), da.ones(right, chunks=1))


@pytest.mark.parametrize(
    "options",
    [
        {"code": "nope"},
        {"code": 3},
        *({"redundancy": r} for r in (-1, 1.5, True, "two", "1.5", [1], 33, 10**6, "33")),
    ],
)
def test_bad_options_are_named(a, b, options):
    ((name, value),) = options.items()
    with pytest.raises(ValueError, match=f"^{name} must be"):
        matmul(a, b, **options)
    with dask.config.set({f"ccam.{name}": value}), pytest.raises(ValueError, match=f"^ccam.{name} must be"):
        matmul(a, b)


@pytest.mark.parametrize("key", ["enabled", "rescue", "panel-size", "task-memory"])
def test_bad_config_is_named(a, b, key):
    with dask.config.set({f"ccam.{key}": "plenty"}), pytest.raises(ValueError, match=f"ccam.{key} must be"):
        matmul(a, b)


@pytest.mark.parametrize("key", ["panel-size", "task-memory"])
@pytest.mark.parametrize("value", [True, False, "true", -1, float("nan"), float("inf"), [1]])
def test_a_size_must_be_a_size(a, b, key, value):
    with dask.config.set({f"ccam.{key}": value}), pytest.raises(ValueError, match=f"ccam.{key} must be"):
        matmul(a, b)


@pytest.mark.parametrize(
    ("name", "typed", "clean"),
    [
        ("redundancy", "2", 2),
        ("redundancy", " 0 ", 0),
        ("redundancy", "AUTO", "auto"),
        ("code", "MDS", "mds"),
    ],
)
def test_options_as_people_type_them(a, b, name, typed, clean):
    expected = matmul(a, b, **{name: clean}).name
    assert matmul(a, b, **{name: typed}).name == expected
    with dask.config.set({f"ccam.{name}": typed}):
        assert matmul(a, b).name == expected


def test_types_that_numpy_rejects(a, b):
    with pytest.raises(TypeError, match="Cannot cast"):
        matmul(a, b, dtype="int32")
    with pytest.raises(TypeError):
        matmul(np.array([["x"]]), np.array([["y"]]))


@pytest.mark.parametrize(
    ("source", "dtype"), [("i1", "i4"), ("?", "i8"), ("i8", "i1"), ("f8", "f2"), ("f8", "f4"), ("i4", "c16")]
)
@pytest.mark.parametrize("lost", [[], [0]])
def test_dtype_is_that_of_the_computation(source, dtype, lost):
    x, y = values((6, 40), source), values((40, 6), source, seed=1)
    with lose_blocks(lost):
        z = matmul(da.from_array(x, (3, 4)), da.from_array(y, (4, 3)), dtype=dtype, redundancy=1)
        assert_blocks(z, np.matmul(x, y, dtype=dtype))


def test_float16_is_rounded_once():
    x = np.array([[60000, 60000, -60000, -60000, 1]], "f2")
    assert matmul(da.from_array(x, 1), da.ones((5, 1), chunks=1, dtype="f2")).compute() == 1


def test_numpy_and_list_operands(a):
    y = values((8, 3))
    assert_eq(matmul(a, y), a.compute() @ y)
    assert_eq(matmul(y.T.tolist(), y), y.T @ y)


def test_building_computes_nothing(a, b):
    with dask.config.set(scheduler=lambda *args, **kwargs: pytest.fail("computed eagerly")):
        (layer,) = product_layers(matmul(a, b, redundancy=1))
    assert not layer.is_materialized()


def test_inputs_are_not_mutated():
    x = values((6, 6))
    x.flags.writeable = False
    a = chunked(x, ((3, 3), (3, 3)))
    with lose_blocks([0]):
        assert_blocks(matmul(a, a, redundancy=1), x @ x)


def test_keys_follow_the_settings(a, b):
    names = [matmul(a, b).name, matmul(a, b, dtype="f4").name, matmul(a, b, redundancy=1).name]
    names.append(matmul(a, b, redundancy=1, code=CODE_NAMES[-1]).name)
    with lose_blocks([0]):
        names.append(matmul(a, b, redundancy=1).name)
    for key in ("rescue", "enabled"):
        with dask.config.set({f"ccam.{key}": False}):
            names.append(matmul(a, b).name)
    assert len(set(names)) == len(names)


def test_keys_are_the_same_in_another_process():
    script = (
        "import dask.array as da, dask_ccam\n"
        "z = dask_ccam.matmul(da.ones((6, 6), chunks=2), da.ones(6, chunks=3), redundancy=1)\n"
        "print(sorted(map(str, z.dask)))"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    z = matmul(da.ones((6, 6), chunks=2), da.ones(6, chunks=3), redundancy=1)
    assert printed.strip() == str(sorted(map(str, z.dask)))


def test_the_layer_pickles_small():
    x = da.ones((320, 320), chunks=10)
    (layer,) = product_layers(matmul(x, x + 1, redundancy=1))
    keys = set(layer)
    pickled = pickle.dumps(layer)
    assert len(pickled) < 3000
    assert set(pickle.loads(pickled)) == keys


def test_marks_describe_their_tasks():
    z = matmul(array((5, 23), ((2, 3), 1)), array((23, 4), (1, 4)))
    tasks = optimized_tasks(z)
    found = marks(tasks)
    assert sum(mark.flops for mark in found if mark.role == "panel") == 2 * 5 * 23 * 4
    assert {mark.role for mark in found} == {"panel", "sum"}
    assert sorted(mark.block for mark in found if mark.final) == [(0, 0), (1, 0)]
    assert tasks[z.name, 1, 0].mark.final
    assert tasks[z.name, 1, 0].mark.shape == (3, 4)
    starts = [{m.inner for m in found if m.role == "panel" and m.block == (i, 0)} for i in (0, 1)]
    assert starts[0] == starts[1]


@pytest.mark.parametrize("optimize_graph", [True, False])
def test_parities_are_listed_but_never_run_locally(a, b, optimize_graph):
    z = matmul(a, b, redundancy=2)
    assert prefixes(z.dask)["ccam-parity"] == 2 * 2
    assert "ccam-parity" not in prefixes(matmul(a, b).dask)
    with Ran() as ran:
        result = z.compute(optimize_graph=optimize_graph)
    assert_close(result, a.compute() @ b.compute())
    assert {name for name in prefixes(ran.keys) if name.startswith("ccam")} == {"ccam-product"}


def test_a_parity_can_be_culled_to(a, b):
    z = matmul(a, b, redundancy=1)
    key = next(key for key in z.dask if key_split(key) == "ccam-parity")
    assert dask.get(dict(z.dask.cull([key])), key) is not None


def test_a_slice_keeps_one_block_or_one_group(a, b):
    assert [mark.block for mark in marks(optimized_tasks(matmul(a, b, redundancy=1)[3:6, :2]))] == [(1, 0)]
    with lose_blocks([0]):
        z = matmul(a, b, redundancy=1)
    group = plan_of(z).group_of((0, 0))
    assert {mark.block for mark in marks(optimized_tasks(z[:3, :3]))} == {
        x for row in group.blocks for x in row
    }
    assert len(marks(optimized_tasks(z[:3, 3:6]))) == 1


def test_annotations_are_those_in_force_when_built(a):
    with dask.annotate(priority=3):
        z = matmul(a, da.ones(8, chunks=3))
    with dask.annotate(priority=9):
        culled = z.dask.cull(z.__dask_keys__())
    ours = [layer.annotations for name, layer in culled.layers.items() if name.startswith("ccam")]
    assert ours == [{"priority": 3}] * 4  # two folds, the product and the unfold


def test_clone_and_bind(a, b):
    z = matmul(a, b, redundancy=1)
    for other in (clone(z, omit=[a, b]), bind(z, a.sum(), omit=[a, b])):
        assert not {key for key in other.dask if key_split(key).startswith("ccam")} & set(z.dask)
        assert_close(other.compute(), z.compute())


def test_delayed_store_and_chains(a, b):
    expected = a.compute() @ b.compute()
    z = matmul(a, b)
    assert_close(dask.delayed(np.copy)(z).compute(), expected)
    target = np.empty(z.shape)
    z.store(target)
    assert_close(target, expected)
    assert_blocks(matmul(z, z + 1), expected @ (expected + 1))


@pytest.mark.parametrize("outer", [False, True])
def test_a_gram_matrix_reads_one_array_and_computes_one_triangle(outer):
    x = array((9, 9), 3)
    z = matmul(x, x.T) if outer else matmul(x.T, x)
    assert not any(name.startswith("transpose") for name in z.dask.layers)
    found = marks(optimized_tasks(z))
    assert {mark.block for mark in found} == {(i, j) for i in range(3) for j in range(i, 3)}
    assert all(m.transposed != outer and m.transposed_right == outer for m in found if m.role == "panel")
    result = z.compute()
    assert_close(result, (x @ x.T if outer else x.T @ x).compute())
    assert_close(z[6:, :3].compute(), result[6:, :3])


def test_disabled_builds_plain_tasks_with_numpys_answer():
    x = values((6, 6), "i1")
    with dask.config.set({"ccam.enabled": False}), lose_blocks([0, 1]):
        z = matmul(da.from_array(x, 2), da.from_array(x, 2), redundancy=1)
    assert not marks(z.dask)
    assert b"Terms" not in pickle.dumps(z)
    assert_blocks(z, x @ x)


def uncodable():
    x = values((4, 4))
    whole = da.from_array(x, 2)
    unknown = whole[whole[:, 0] > -9]
    numbers = np.arange(16).reshape(4, 4).astype(object) * 10**30
    yield unknown, whole, x @ x, "unknown"
    yield unknown.T, unknown, x.T @ x, "unknown"
    yield unknown, whole[0], x @ x[0], "unknown"
    yield da.from_array(numbers, 2), da.from_array(numbers, 2), numbers @ numbers, "objects"
    yield da.ma.masked_array(whole), whole, x @ x, "masked"


@pytest.mark.parametrize(("left", "right", "expected", "reason"), list(uncodable()))
def test_what_cannot_be_coded_runs_plain(left, right, expected, reason):
    with pytest.warns(UserWarning, match=f"redundancy=1 cannot be honoured.*{reason}") as caught:
        z = matmul(left, right, redundancy=1)
    assert caught[0].filename == __file__
    assert all(mark.terms.redundancy == 0 and reason in mark.terms.reason for mark in marks(z.dask))
    assert_close(z.compute(), expected)


def test_unknown_chunks_that_cannot_be_aligned():
    x = array((4, 4), 2)
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        matmul(x[x[:, 0] > 0].T, array((4, 4), 1))


def sparse_types():
    yield from (
        scipy.sparse.csr_array,
        scipy.sparse.csr_matrix,
        scipy.sparse.csc_array,
        scipy.sparse.coo_array,
    )
    yield lambda x: pytest.importorskip("sparse").COO.from_numpy(x)


@pytest.mark.parametrize("convert", list(sparse_types()))
@pytest.mark.parametrize("lost", [[], [0]])
def test_sparse_times_dense(convert, lost):
    x, y = values((9, 8)) * values((9, 8), bool), values((8, 9), seed=1)
    sparse = da.from_array(x, (3, 4)).map_blocks(convert, meta=convert(np.zeros((1, 1))))
    dense = da.from_array(y, (4, 3))
    with lose_blocks(lost), counting() as counts:
        for left, right, expected, group in [
            (sparse, dense, x @ y, (1, 3)),
            (dense, sparse, y @ x, (2, 1)),
            (sparse, dense.rechunk(3), x @ y, (1, 3)),
            (sparse, dense[:, 0], x @ y[:, 0], (1, 1)),
            (sparse.T, dense.T, x.T @ y.T, (1, 2)),
        ]:
            z = matmul(left, right, redundancy=1)
            assert plan_of(z).group_shape == group
            assert type(z._meta) is np.ndarray
            assert_blocks(z, expected)
    assert bool(counts["decoded_blocks"]) == bool(lost)


@pytest.mark.parametrize("convert", list(sparse_types()))
def test_sparse_times_sparse_stays_sparse(convert):
    x = values((8, 8)) * values((8, 8), bool)
    sparse = da.from_array(x, 4).map_blocks(convert, meta=convert(np.zeros((1, 1))))
    assert_close(matmul(sparse, sparse).compute().todense(), x @ x)


@pytest.mark.parametrize("code", CODE_NAMES)
def test_every_code_survives_its_redundancy(a, b, code):
    with lose_blocks([0, 3]), counting() as counts:
        result = matmul(a, b, code=code, redundancy=2).compute(scheduler="sync")
    np.testing.assert_allclose(result, a.compute() @ b.compute(), atol=1e-8)
    assert counts["decoded_blocks"] + counts["recomputed_blocks"] >= 4


def test_lose_blocks_checks_its_input(a, b):
    with lose_blocks([0]):
        with pytest.raises(ValueError, match="explicit redundancy"):
            matmul(a, b)
        with pytest.raises(ValueError, match="redundancy is 0"):
            matmul(a, b, redundancy=0)
    with (
        lose_blocks([0, 8]),
        pytest.raises(ValueError, match=r"\[0, 8\] of a group, but the redundancy is 1"),
    ):
        matmul(a, b, redundancy=1)
    for indices in ([-1], [0.5], ["0"], [999], range(10**12)):
        with pytest.raises(ValueError, match="index"):
            lose_blocks(indices)
    with pytest.raises(TypeError, match="list"):
        lose_blocks(0)


def test_lose_blocks_ignores_what_a_short_group_lacks():
    x, y = array((9, 4), (1, 4)), array((4, 2), -1)  # groups of 5 and 4, with one parity each
    with pytest.warns(UserWarning, match=r"\[99\].*0 to 5"), lose_blocks([5, 99]), counting() as counts:
        assert_close(matmul(x, y, redundancy=1).compute(scheduler="sync"), x.compute() @ y.compute())
    assert not counts
    with lose_blocks([4]), counting() as counts:
        matmul(x, y, redundancy=1).compute(scheduler="sync")
    assert counts == {"decoded_blocks": 1}
