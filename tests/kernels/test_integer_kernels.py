import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_ccam._kernels import integers, jit, panel_product

INTEGERS = ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]


def draw(shape, dtype, bits, seed):
    info = np.iinfo(dtype)
    low, high = max(info.min, -(2**bits)), min(info.max, 2**bits)
    return np.random.default_rng(seed).integers(low, high, shape, dtype, endpoint=True)


@settings(max_examples=250, derandomize=True, deadline=None, database=None)
@given(
    dtypes=st.tuples(*[st.sampled_from(INTEGERS)] * 3),
    bits=st.tuples(*[st.sampled_from([0, 3, 7, 8, 15, 22, 23, 31, 64])] * 2),
    depth=st.sampled_from([130, 257, 1100]),
)
def test_any_values_in_any_types_wrap_as_in_numpy(dtypes, bits, depth):
    a, b = draw((30, depth), dtypes[0], bits[0], 0), draw((depth, 31), dtypes[1], bits[1], 1)
    expected = a.astype(dtypes[2]) @ b.astype(dtypes[2])
    actual = panel_product([a[:, :3], a[:, 3:]], [b[:3], b[3:]], dtypes[2])
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("limit", [2**24, 2**53])
@pytest.mark.parametrize("depth", [255, 256, 257, 301, 1025])
def test_sums_on_either_side_of_what_a_float_holds(limit, depth):
    edge = math.isqrt(limit // depth)
    for value in range(edge - 1, edge + 4):
        a = np.full((24, depth), value)
        assert (panel_product([a], [-a.T], "int64") == -(value**2) * depth).all()


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_the_most_negative_value(dtype):
    a, b = np.full((50, 51), np.iinfo(dtype).min, dtype), np.ones((51, 50), dtype)
    a[:, 0] = 1
    np.testing.assert_array_equal(panel_product([a], [b], "int64"), np.matmul(a, b, dtype="int64"))


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("compiled", [False, True])
def test_full_range_values(dtype, compiled, monkeypatch):
    kernel = jit.BackgroundKernel("add_wrapping_product")
    monkeypatch.setattr(integers, "_add_product", kernel)
    if compiled:
        kernel.load(integers.wrapping_signature(np.dtype(dtype)))
        monkeypatch.setattr(kernel, "standing_in", None)
    a, b = draw((9, 263), dtype, 64, 0), np.asfortranarray(draw((263, 530), dtype, 64, 1))
    np.testing.assert_array_equal(panel_product([a, a], [b, b], dtype), 2 * (a @ b), strict=True)


@pytest.mark.parametrize("density", [0, 0.05, 1])
def test_bool_is_any_of_and(density):
    a, b = np.random.default_rng(0).random((2, 60, 512)) < density
    actual = panel_product([a[:, :256], a[:, 256:]], [b.T[:256], b.T[256:]], bool)
    np.testing.assert_array_equal(actual, a @ b.T, strict=True)
