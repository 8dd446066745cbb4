"""`matmul` against NumPy, over shapes, chunks, dtypes and lost blocks."""

import warnings

import dask
import dask.array as da
import numpy as np
import pytest
from graph_tools import assert_blocks, chunked, chunkings, counting, plan_of, quick, values
from hypothesis import given
from hypothesis import strategies as st

import dask_ccam
from dask_ccam.testing import lose_blocks

DTYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "g", "c8", "c16"]


@st.composite
def operands(draw, dtypes=DTYPES, smallest=0):
    rows, inner, columns = (draw(st.sampled_from([6, 9, 4, 2, 1, smallest])) for _ in range(3))
    stack = draw(st.lists(st.integers(1, 3), max_size=2))

    def one(core, vector, seed, dtype):
        own = [length if draw(st.booleans()) else 1 for length in stack][draw(st.integers(0, 2)) :]
        shape = (inner,) if vector else (*own, *core)
        x = values(shape, dtype, seed)
        return x, chunked(x, draw(chunkings(shape)))

    vectors = draw(st.sampled_from([(0, 0), (0, 0), (0, 0), (0, 1), (1, 0), (1, 1)]))
    dtype = draw(st.sampled_from(dtypes))
    other = draw(st.sampled_from(dtypes)) if draw(st.booleans()) else dtype
    return one((rows, inner), vectors[0], 1, dtype), one((inner, columns), vectors[1], 2, other)


@quick(250)
@given(operands(), st.sampled_from([1, "64 MiB"]))
def test_matches_numpy(pair, panel_size):
    (x, a), (y, b) = pair
    with dask.config.set({"ccam.panel-size": panel_size}):
        assert_blocks(dask_ccam.matmul(a, b), x @ y)


@pytest.mark.filterwarnings("ignore:lose_blocks has not lost")
@quick(200)
@given(operands(smallest=3), st.integers(1, 3), st.data())
def test_matches_numpy_with_lost_blocks(pair, redundancy, data):
    (x, a), (y, b) = pair
    lost = data.draw(st.sets(st.integers(0, 7), min_size=1, max_size=redundancy))
    with lose_blocks(lost):
        assert_blocks(dask_ccam.matmul(a, b, redundancy=redundancy), x @ y)


@quick(60)
@given(st.data(), st.sampled_from(["?", "i1", "i8", "f2", "f8", "c16"]), st.booleans(), st.booleans())
def test_products_with_their_own_transpose(data, dtype, outer, lose):
    x = values((7, 6), dtype)
    a = chunked(x, data.draw(chunkings(x.shape)))
    (x, y), (a, b) = ((x, x.T), (a, a.T)) if outer else ((x.T, x), (a.T, a))
    with lose_blocks([0] if lose else []):
        assert_blocks(dask_ccam.matmul(a, b, redundancy=1 if lose else None), x @ y)


@quick(60)
@given(st.data())
def test_chunks_are_those_of_dask(data):
    lengths = st.integers(1, 5)
    a, b = (
        da.ones(shape, chunks=tuple(data.draw(lengths) for _ in shape))
        for shape in data.draw(
            st.sampled_from(
                [((4, 5), (5, 3)), ((5,), (4, 5, 3)), ((5, 1, 4, 5), (5, 3, 5, 2)), ((5, 4, 5), (5,))]
            )
        )
    )
    with warnings.catch_warnings(action="ignore"):
        assert dask_ccam.matmul(a, b).chunks == (a @ b).chunks


@quick(30)
@given(st.sets(st.integers(0, 7), min_size=1, max_size=2))
def test_every_lost_block_is_decoded(lost):
    x, y = values((9, 8)), values((8, 4), seed=1)
    with lose_blocks(lost), counting() as counts:
        z = dask_ccam.matmul(chunked(x, ((3, 3, 3), (4, 4))), chunked(y, ((4, 4), (2, 2))), redundancy=2)
        np.testing.assert_allclose(z.compute(scheduler="sync"), x @ y, atol=1e-11)
    assert plan_of(z).group_shape == (3, 2)
    assert counts == ({"decoded_blocks": n} if (n := sum(index < 6 for index in lost)) else {})
