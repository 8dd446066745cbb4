"""Masked arrays follow `np.ma.dot`, and missing values are not taken for numbers."""

import dask
import dask.array as da
import numpy as np
import pytest
from graph_tools import chunked, chunkings, counting, quick, values
from hypothesis import given
from hypothesis import strategies as st

from dask_ccam import matmul
from dask_ccam.testing import lose_blocks

FROM_NETCDF = np.ma.masked_equal([[1, 9e36, 2], [3, 4, 5]], 9e36)


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(np.ma.getmaskarray(actual), np.ma.getmaskarray(expected))
    np.testing.assert_allclose(np.ma.filled(actual, 0), np.ma.filled(expected, 0), atol=1e-5)


@pytest.mark.parametrize("chunks", [None, 1, 2])
def test_what_is_under_the_mask_does_not_count(chunks):
    x = FROM_NETCDF if chunks is None else da.from_array(FROM_NETCDF, chunks)
    assert matmul(x, np.ones(3)).compute().tolist() == [3, 12]
    assert matmul(x, np.ones((3, 4))).compute().tolist() == [[3] * 4, [12] * 4]
    assert matmul(np.ones(3), x.T).compute().tolist() == [3, 12]
    assert matmul(x[0], x[1]).compute() == 13
    assert matmul(x[0, 1:2], x[1, 1:2]).compute() is np.ma.masked
    assert type(matmul(x, x.T)._meta) is np.ma.MaskedArray


@quick(60)
@given(st.data(), st.sampled_from(["?", "i1", "i8", "f4", "f8", "c16"]), st.sampled_from(["l", "r", "lr"]))
def test_any_chunking_gives_numpys_answer(data, dtype, masked_sides):
    def operand(side, shape, seed):
        x = values(shape, dtype, seed)
        if side in masked_sides:
            x = np.ma.MaskedArray(x, ~values(shape, bool, data.draw(st.integers(2, 99))))
        lazy = chunked(x, data.draw(chunkings(shape)))
        return x, da.Array(lazy.dask, lazy.name, lazy.chunks, meta=x) if data.draw(st.booleans()) else lazy

    (x, a), (y, b) = operand("l", (5, 4), 0), operand("r", (4, 3), 1)
    with dask.config.set({"ccam.panel-size": data.draw(st.sampled_from([1, "1 MiB"]))}):
        assert_same(matmul(a, b).compute(scheduler="sync"), np.ma.dot(x, y))


def test_stacks_and_objects():
    x, y = np.ma.masked_less(values((2, 4, 3)), 0.5), values((3, 2), seed=1)
    assert_same(matmul(da.from_array(x, 2), y).compute(), np.ma.dot(x, y))
    assert matmul(da.from_array(FROM_NETCDF.astype(object), 1), np.ones(3)).compute().tolist() == [3, 12]


@pytest.mark.parametrize("dtype", ["f8", "i8"])
def test_a_mask_that_the_array_does_not_declare_is_never_mixed_into_a_parity(dtype):
    x, y = np.ma.MaskedArray(values((4, 6), dtype), values((4, 6), bool, 1)), values((6, 4), dtype, 2)
    with lose_blocks([0]), counting() as counts:
        z = matmul(chunked(x, ((2, 2), (3, 3))), da.from_array(y, (3, 2)), redundancy=1)
        assert_same(z.compute(scheduler="sync"), np.ma.dot(x, y))
    assert counts == {"recomputed_blocks": 1}


@pytest.mark.parametrize(
    ("operand", "cause"),
    [
        (None, "None"),
        ([None], "None"),
        ([[1.0], (None,)], "None"),
        (np.array([None]), "None"),
        ([np.ma.masked], "masked values"),
        (list(FROM_NETCDF), "masked values"),
    ],
)
def test_missing_values_in_plain_containers_are_refused(operand, cause):
    with pytest.raises(TypeError, match=f"^a .*{cause}"):
        matmul(operand, np.ones((1, 2)))
    with pytest.raises(TypeError, match=f"^b .*{cause}"):
        matmul(np.ones((2, 1)), operand)
