import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_ccam._kernels import combine, jit, mixing, warm


class NeverCompiled(jit.BackgroundKernel):
    def load(self, signature):
        pass


class AlwaysCompiled(jit.BackgroundKernel):
    def ready(self, signature):
        self.load(signature)
        return super().ready(signature)


KERNELS = NeverCompiled("mix"), AlwaysCompiled("mix")


def both_ways(*args, **kwargs):
    """The result, once NumPy and the compiled kernel have given the same bits."""
    results = []
    for kernel in KERNELS:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(mixing, "_mix", kernel)
            results.append(combine(*args, **kwargs))
    assert results[0].tobytes() == results[1].tobytes()
    return results[0]


def padded(block, shape, dtype):
    out = np.zeros(shape, dtype)
    block = block[: shape[0], : shape[1]]
    out[: block.shape[0], : block.shape[1]] = block
    return out


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    shape=st.sampled_from([(0, 3), (3, 4), (40, 50), (1, 1500), (1500, 1), (35, 2100)]),
    types=st.sampled_from(["dd", "ff", "DD", "FF", "ee", "gg", "qq", "bq", "?q", "dD"]),
    blocks=st.lists(
        st.tuples(st.integers(-2, 2), st.integers(-2, 2), st.sampled_from("CFR")), min_size=1, max_size=3
    ),
    regular=st.sampled_from([0, 3, 4, 9]),
    scaled=st.tuples(*[st.booleans()] * 4),
)
def test_it_is_the_formula(shape, types, blocks, regular, scaled):
    rng = np.random.default_rng(0)
    source, dtype = map(np.dtype, types)

    def make(taller, wider, layout):
        size = max(0, shape[0] + taller), max(0, shape[1] + wider)
        values = rng.uniform(-9, 9, size) + (1j * rng.random(size) if source.kind == "c" else 0)
        return values.astype(source)[::-1, ::-1] if layout == "R" else values.astype(source, order=layout)

    def factors(*size):
        return rng.integers(-3, 4, size) if dtype.kind == "i" else rng.uniform(-1, 1, size)

    blocks = [make(*block) for block in [(0, 0, "C")] * regular + blocks]
    count, (height, width) = len(blocks), shape
    sizes = [(count, height), (count, width), (height,), (width,)]
    weights, scales = factors(count), [factors(*size) if on else None for size, on in zip(sizes, scaled)]
    actual = both_ways(blocks, weights, shape, dtype, *scales)

    rows, columns, out_rows, out_columns = (np.ones(n) if s is None else s for s, n in zip(scales, sizes))
    stack = np.stack([padded(block, shape, complex) for block in blocks])
    expected = np.einsum("i,ir,irc,ic,r,c->rc", weights, rows, stack, columns, out_rows, out_columns)
    assert (actual.dtype, actual.shape) == (dtype, shape)
    tolerance = 0 if dtype.kind == "i" else 200 * max(np.finfo(dtype).eps, 2e-16)
    np.testing.assert_allclose(actual.astype(complex), expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64"])
def test_integers_wrap(dtype):
    info = np.iinfo(dtype)
    a, b = np.random.default_rng(0).integers(info.min, info.max, (2, 40, 40), dtype)
    actual = both_ways([a, b], [-3, 2**64 - 1], a.shape, dtype)
    np.testing.assert_array_equal(actual, -(a + a + a) - b, strict=True)


@pytest.mark.parametrize("order", "CF")
def test_a_zero_factor_leaves_out_what_is_not_finite(order):
    block = np.ones((40, 40), order=order)
    block[3], block[:, 5] = np.nan, np.inf
    rows, columns = np.arange(40) != 3, np.arange(40) != 5
    blocks = [block, np.full((40, 40), np.nan), np.ones((40, 40))]
    actual = both_ways(blocks, [2, 0, 1], (40, 40), float, [rows, None, None], [columns, None, None])
    np.testing.assert_array_equal(actual, 1 + 2 * np.outer(rows, columns))
    actual = both_ways([block] * 4, [1] * 4, (40, 40), float, [rows] * 4, [columns] * 4)
    np.testing.assert_array_equal(actual, 4 * np.outer(rows, columns))
    np.testing.assert_array_equal(both_ways([block], [1], (40, 40), float), block)


def test_scales_come_before_weights_so_that_huge_values_do_not_overflow():
    block = np.full((40, 40), 2.0**1023)
    assert (both_ways([block] * 2, [4, 4], (40, 40), float, np.full((2, 40), 2.0**-1023)) == 8).all()


def test_a_ragged_block_needs_only_its_own_scales():
    actual = both_ways([np.ones((2, 1))], [1], (3, 2), float, [np.array([2, 3])], [np.array([5])])
    np.testing.assert_array_equal(actual, [[10, 0], [15, 0], [0, 0]])


def test_complex_weights():
    block = np.full((40, 40), 1 + 2j)
    assert (both_ways([block, block], [1j, 2], (40, 40), complex) == 5j).all()


def test_nothing_but_the_result_is_allocated():
    blocks = [np.ones((300, 300)) for _ in range(4)]
    warm()
    tracemalloc.start()
    try:
        combine(blocks, [1, 2, 3, 4], (300, 300), float, np.ones((4, 300)), np.ones((4, 300)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.2 * blocks[0].nbytes


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"weights": [1, 2]}, ValueError, "1 blocks but 2 weights"),
        ({"shape": (2,)}, ValueError, "two-dimensional"),
        ({"dtype": bool}, TypeError, "numeric"),
        ({"dtype": int, "weights": [0.5]}, ValueError, "whole"),
        ({"weights": [1j]}, TypeError, "complex"),
        ({"row_scales": [np.ones(1)]}, ValueError, "too few"),
        ({"out_column_scale": np.ones(1)}, ValueError, "too few"),
        ({"blocks": [np.ma.ones((2, 2))]}, TypeError, "dense"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        combine(**{"blocks": [np.ones((2, 2))], "weights": [1], "shape": (2, 2), "dtype": float} | change)
