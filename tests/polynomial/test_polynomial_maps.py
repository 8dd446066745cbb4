"""`map_blocks` against Dask's own, with lost blocks."""

import json
import subprocess
import sys

import dask
import dask.array as da
import numpy as np
import pytest
from graph_tools import array, assert_blocks, chunked, chunkings, counting, quick, values
from hypothesis import given
from hypothesis import strategies as st

import dask_ccam
from dask_ccam import explain, map_blocks
from dask_ccam.testing import lose_blocks

x, w = array((80, 6), (10, 6)), values(5, seed=1)


def gram(b):
    return b.T @ b


def gradient(b):
    return (b[:, 1:].T @ (b[:, 1:] @ w - b[:, 0]))[None]


def activation(b):
    return 0.25 * b**2 + 0.5 * b + 0.125


def summary(z):
    (only,) = explain(z).products
    return only


@pytest.mark.parametrize("lost", [[], [0], [2, 7], [3, 12]])
@pytest.mark.parametrize(
    ("func", "options"),
    [
        (activation, {}),
        (gram, {"chunks": (6, 6)}),
        (lambda b: gram(b)[None], {"chunks": (1, 6, 6)}),
        (gradient, {"chunks": ((1,) * 8, 5), "dtype": float}),
    ],
)
def test_it_gives_dasks_result_and_decodes_what_is_lost(func, options, lost):
    plain = x.map_blocks(func, **options)
    with lose_blocks(lost), counting() as counts:
        z = map_blocks(func, x, degree=2, redundancy=2, **options)
        assert (z.chunks, z.dtype) == (plain.chunks, plain.dtype)
        np.testing.assert_allclose(z.compute(scheduler="sync"), plain.compute(), rtol=0, atol=1e-10)
    assert counts == ({"decoded_blocks": n} if (n := sum(index < 8 for index in lost)) else {})


def test_a_lost_block_is_never_evaluated():
    seen = []

    def spy(b):
        seen.append(b)
        return b * b

    with lose_blocks([0, 5]):
        z = map_blocks(spy, x, degree=2, redundancy=2, dtype=float)
    seen.clear()
    z.compute(scheduler="sync")
    corners = {b[0, 0] for b in seen if isinstance(b, np.ndarray)}
    assert len(seen) == 16
    assert corners == {x.compute()[10 * i, 0] for i in (1, 2, 3, 4, 6, 7)}


def test_fewer_axes_in_chunks_drop_the_last():
    with lose_blocks([1]):
        z = map_blocks(lambda b: (b * b).sum(axis=1), x, degree=2, redundancy=2, chunks=(10,))
    assert_blocks(z, (x.compute() ** 2).sum(axis=1))


@pytest.mark.filterwarnings("ignore:lose_blocks has not lost")
@quick(80)
@given(st.data(), st.sampled_from(["f8", ">f8", "f4", "f2", "c16", "i8", "i1"]), st.integers(1, 3))
def test_any_chunks_type_and_losses(data, dtype, redundancy):
    def func(b):
        return b**degree - b[::-1] + b.sum(axis=0, dtype=b.dtype.type)

    degree, shape = data.draw(st.integers(1, 3)), data.draw(st.sampled_from([(24,), (24, 3), (24, 2, 0)]))
    even = da.core.normalize_chunks(data.draw(st.integers(1, 7)), (24,))
    (rows,) = data.draw(st.one_of(st.just(even), chunkings((24,))))
    a = chunked(np.asfortranarray(values(shape, dtype)), (rows, *((n,) for n in shape[1:])))
    with lose_blocks(data.draw(st.sets(st.integers(0, 9), min_size=1, max_size=redundancy))):
        z = map_blocks(func, a, degree=degree, redundancy=redundancy)
    assert_blocks(z, a.map_blocks(func).compute(scheduler="sync"))


@pytest.mark.parametrize(
    ("degree", "redundancy", "code", "n"),
    [
        (1, 1, "lagrange", 10),
        (2, 1, "replication", 16),
        (2, 2, "lagrange", 18),
        (3, 2, "replication", 24),
        (3, 3, "lagrange", 26),
        (10**9, 32, "replication", 264),
    ],
)
def test_it_takes_whichever_needs_fewer_tasks(degree, redundancy, code, n):
    z = map_blocks(activation, x, degree=degree, redundancy=redundancy)
    (row,) = json.loads(json.dumps(explain(z + 1).to_dict(), allow_nan=False))["products"]
    assert [row[key] for key in ("code", "k", "n", "losses_tolerated")] == [code, 8, n, redundancy]
    assert row["extra_work"] == n / 8 - 1
    assert repr(explain(z)).startswith("1 map, 1 coded, 1 rescued")
    assert f"takes {n} tasks" in repr(explain(z))


@pytest.mark.parametrize(
    ("source", "redundancy", "reason"),
    [
        (array((80, 6), (10, 6), "i8"), 2, "int64 cannot be interpolated"),
        (da.ma.masked_less(x, 0), 2, "masked chunks"),
        (x[x[:, 0] > 0], 2, "unknown"),
        (x.astype("f4"), 4, "too inaccurate in float32"),
        (x, 32, "too inaccurate in float64"),
    ],
)
def test_what_cannot_be_interpolated_is_replicated(source, redundancy, reason):
    with lose_blocks([0, 8]), counting() as counts:
        z = map_blocks(np.square, source, degree=2, redundancy=redundancy)
        np.testing.assert_array_equal(z.compute(scheduler="sync"), np.square(source.compute()), strict=True)
    assert summary(z).code == "replication"
    assert reason in summary(z).reason
    assert counts == {"decoded_blocks": 1}


def spoilt(block, scale=1.0, first=None):
    data = values((80, 6)) + 100
    data[10 * block : 10 * block + 10] *= scale
    if first is not None:
        data[10 * block, 0] = first
    return da.from_array(data, (10, 6))


@pytest.mark.parametrize(
    ("func", "source"),
    [
        (np.tanh, x),
        (lambda b: b**3, x),
        # Linear on every block but the lost one, and on every mixture.
        (lambda b: np.maximum(b, 0), spoilt(0, first=-0.1)),
        (lambda b: np.where(b == 101, 0, b), spoilt(0, first=101)),
        (lambda b: np.array(b.tolist()) ** 2, x),
        (np.square, spoilt(0, scale=1e-6)),
        (np.square, spoilt(3, first=1e9)),
        (np.square, spoilt(3, first=np.nan)),
        (np.square, x.map_blocks(np.ma.masked_less, 0, meta=x._meta)),
    ],
)
def test_a_block_that_cannot_be_trusted_is_computed_plainly(func, source):
    with lose_blocks([0]), counting() as counts:
        z = map_blocks(func, source, degree=2, redundancy=2, dtype=float)
        np.testing.assert_array_equal(z.compute(scheduler="sync"), source.map_blocks(func).compute())
    assert counts == {"recomputed_blocks": 1}


@pytest.mark.parametrize("redundancy", [1, 2])
def test_a_function_may_work_in_place(redundancy):
    def square(b):
        b *= b
        return b

    source = (x + 0).persist()
    with lose_blocks([0]):
        assert_blocks(map_blocks(square, source, degree=2, redundancy=redundancy), x.compute() ** 2)
    np.testing.assert_array_equal(source, x)


def test_blocks_of_another_height_form_their_own_group():
    z = map_blocks(activation, array((163, 6), (10, 6)), degree=2, redundancy=2)
    assert (summary(z).code, summary(z).k, summary(z).groups) == ("lagrange", 8, 3)
    assert summary(z).details["groups of 1"].startswith("replication takes 3 tasks")


def test_groups_shrink_to_fit_the_memory():
    with dask.config.set({"ccam.task-memory": 4000}):
        found = summary(map_blocks(activation, x, degree=2, redundancy=2))
    assert (found.k, found.task_memory_bytes) == (3, 7 * 480)


@pytest.mark.parametrize("redundancy", [None, "auto", 0])
def test_without_a_number_there_is_only_rescue(redundancy):
    z = map_blocks(activation, x, degree="2", redundancy=redundancy)
    assert (summary(z).coded, summary(z).rescue) == (False, True)
    assert_blocks(z, activation(x.compute()))


def test_ccam_enabled_false():
    with dask.config.set({"ccam.enabled": False}):
        assert map_blocks(activation, x, degree=2, redundancy=2).name == x.map_blocks(activation).name


def test_names_annotations_and_optimize():
    def build(degree=2):
        with dask.annotate(retries=3):
            return map_blocks(activation, x @ gram(x), degree=degree, redundancy=2)

    assert build().name == build().name != build(3).name
    with dask.config.set({"ccam.redundancy": 1}):
        z = dask_ccam.optimize(build())
    assert z.name != build().name
    assert z.dask.layers[z.name].annotations == {"retries": 3}
    assert_blocks(z, activation(x.compute() @ gram(x.compute())))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        *(({"degree": bad}, ValueError, "degree must be") for bad in (0, -1, 1.5, True, None, "two")),
        ({"redundancy": 10**6}, ValueError, "redundancy must be"),
        ({"func": x}, TypeError, "func must be a function"),
        ({"func": dask.delayed(gram)}, TypeError, "func must be a function"),
        ({"func": lambda b, block_id=None: b}, TypeError, "block_id"),
        ({"func": dask_ccam.once(gram)}, ValueError, "gram is marked with once"),
        ({"x": x.rechunk(3)}, ValueError, r"first axis only.*x.rechunk\(\{1: -1\}\)"),
        ({"x": x.sum()}, ValueError, "scalar"),
        ({"x": None}, TypeError, "None"),
        ({"chunks": 6}, TypeError, "chunks must be a tuple"),
        ({"chunks": ((1, 1), 6, 6)}, ValueError, "x has 8"),
        ({"chunks": ((6, 6), 6)}, ValueError, "8 blocks"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        map_blocks(**{"func": activation, "x": x, "degree": 2} | change)


def test_lose_blocks_checks_its_input():
    with lose_blocks([0, 1, 17]), pytest.raises(ValueError, match="redundancy is 2"):
        map_blocks(activation, x, degree=2, redundancy=2)
    with pytest.warns(UserWarning, match="0 to 17"), lose_blocks([18]):
        map_blocks(activation, x, degree=2, redundancy=2)


def test_expression_arrays():
    script = """
import dask
dask.config.set({"array.query-planning": True})
import dask.array as da, dask_ccam
x = da.ones((8, 2), chunks=(1, 2)) + 1
with dask_ccam.testing.lose_blocks([0]):
    z = dask_ccam.map_blocks(lambda b: b * b, x, degree=2, redundancy=2)
assert abs((z + x).compute() - 6).max() < 1e-10
"""
    subprocess.run([sys.executable, "-c", script], check=True)
