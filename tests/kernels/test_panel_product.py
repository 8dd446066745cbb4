import subprocess
import sys
import threading
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_ccam import _events
from dask_ccam._kernels import add_blocks, blas, panel_product
from dask_ccam._kernels.dtypes import working_dtype

BLAS_TYPES = ["float32", "float64", "complex64", "complex128"]


def unaligned(x):
    copy = np.empty(x.nbytes + 1, np.uint8)[1:].view(x.dtype).reshape(x.shape)
    copy[...] = x
    return copy


LAYOUTS = {
    "C": np.ascontiguousarray,
    "F": np.asfortranarray,
    "window": lambda x: np.pad(x, 3)[3:-3, 3:-3],
    "strided": lambda x: x.repeat(2, axis=1)[:, ::2],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "broadcast": lambda x: np.broadcast_to(x[:1], x.shape),
    "swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "unaligned": unaligned,
}


def whole_numbers(shape, dtype="float64", seed=0):
    """Values whose products are exact in every type, so that results can be compared for equality."""
    real, imaginary = np.random.default_rng(seed).integers(-3, 4, (2, *shape))
    return np.asarray(real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.fixture(params=["numpy", "scipy"])
def either_blas(request, monkeypatch):
    if request.param == "scipy":
        monkeypatch.setattr(blas, "_address_in_numpy", lambda name: None)
    blas._routine.cache_clear()
    yield
    blas._routine.cache_clear()


@pytest.mark.parametrize("dtype", BLAS_TYPES)
def test_every_pair_of_layouts(dtype, either_blas):
    for left_layout in LAYOUTS.values():
        for right_layout in LAYOUTS.values():
            lefts = [left_layout(whole_numbers((130, k), dtype, k)) for k in (7, 1)]
            rights = [right_layout(whole_numbers((k, 140), dtype, k + 1)) for k in (7, 1)]
            assert_same(panel_product(lefts, rights, dtype), lefts[0] @ rights[0] + lefts[1] @ rights[1])


@pytest.mark.parametrize("dtype", [*BLAS_TYPES, "int32", "bool"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_gram_matrix_uses_its_symmetry(dtype, layout, either_blas, monkeypatch):
    monkeypatch.delattr(blas, "gemm")
    chunks = [LAYOUTS[layout](whole_numbers((k, 150), dtype, k)) for k in (20, 1)]
    whole = np.concatenate(chunks)
    assert_same(panel_product([x.T for x in chunks], chunks, dtype), whole.T @ whole)


def test_what_only_looks_symmetric_is_not():
    x, y = whole_numbers((130, 130)), whole_numbers((130, 130), seed=1)
    assert_same(panel_product([x], [x], float), x @ x)
    assert_same(panel_product([x.T, y.T], [x, x], float), x.T @ x + y.T @ x)
    assert_same(panel_product([x.T[:129]], [x], float), x.T[:129] @ x)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    stacks=st.sampled_from([((), ()), ((2,), ()), ((), (2,)), ((2, 1), (3,)), ((0,), (1,))]),
    rows=st.sampled_from([(0,), (1,), (5,), (130,)]),
    columns=st.sampled_from([(0,), (1,), (6,), (131,)]),
    depths=st.lists(st.sampled_from([0, 1, 9]), min_size=1, max_size=3),
    dtypes=st.tuples(*[st.sampled_from("?bBhiqQefdgFDG")] * 2),
)
def test_shapes_and_types_follow_numpy(stacks, rows, columns, depths, dtypes):
    left_stack, right_stack = stacks
    lefts = [abs(whole_numbers((*left_stack, *rows, k), seed=k)).astype(dtypes[0]) for k in depths]
    rights = [abs(whole_numbers((*right_stack, k, *columns), seed=k + 1)).astype(dtypes[1]) for k in depths]
    for chunk in lefts + rights:
        chunk.flags.writeable = False
    expected = np.concatenate(lefts, -1) @ np.concatenate(rights, -2)
    assert_same(panel_product(lefts, rights, expected.dtype), expected)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("gram", [False, True])
def test_nan_and_infinity_spread_as_in_numpy(gram):
    a = whole_numbers((130, 20))
    a[3, 4], a[7, 15], a[9, 2] = np.nan, np.inf, -np.inf
    b = a.T if gram else whole_numbers((20, 130), seed=1)
    assert_same(panel_product([a[:, :9], a[:, 9:]], [b[:9], b[9:]], float), a @ b)


@pytest.mark.parametrize("side", [2, 130])
def test_float16_is_rounded_once(side):
    large, ones = np.full((side, 2), 60000, "float16"), np.ones((2, side), "float16")
    lefts, expected = [large, ones.T, -large], np.full((side, side), 2, "float16")
    assert_same(panel_product(lefts, [ones] * 3, "float16"), expected)
    partial_sums = [panel_product([left], [ones], working_dtype("float16")) for left in lefts]
    assert_same(add_blocks(partial_sums, "float16"), expected)


def test_object_chunks():
    a = np.array([[Fraction(1, 3), 2**70], [5, Fraction(2, 7)]])
    assert_same(panel_product([a, a], [a, a], object), 2 * (a @ a))
    dot = panel_product([a[:1], a[1:]], [a[:1].T, a[1:].T], object)
    assert add_blocks([dot, dot], object) == 2 * (a.ravel() @ a.ravel())


def test_masked_chunks():
    a = np.ma.masked_less(whole_numbers((130, 130)), -2)
    actual, expected = panel_product([a], [a.T], float), np.ma.dot(a, a.T)
    assert_same(actual.mask, expected.mask)
    assert_same(add_blocks([actual, actual], float).filled(0), 2 * expected.filled(0))


@pytest.mark.parametrize("side", [3, 130])
def test_bad_panels_raise(side):
    a = np.ones((side, side))
    for lefts, rights in [([], []), ([a], [a, a]), ([a], [a[1:]]), ([a, a[:1]], [a, a])]:
        with pytest.raises(ValueError, match=r"chunks|shapes|mismatch"):
            panel_product(lefts, rights, float)


@pytest.mark.parametrize("order", "CF")
def test_a_panel_allocates_only_its_result(order):
    a, b = (np.ones((300, 300), order=order) for _ in range(2))
    panel_product([a], [b], float)
    tracemalloc.start()
    try:
        panel_product([a] * 3, [b] * 3, float)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.2 * a.nbytes


def test_blas_releases_the_gil():
    a, out = np.ones((400, 400)), np.empty((400, 400))
    blas.gemm(out, a, a, accumulate=False)
    go, ran = threading.Event(), []
    other = threading.Thread(target=lambda: go.wait() and ran.append(True))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # the other thread now runs only if this one gives way
    try:
        other.start()
        go.set()
        for _ in range(5000):
            if not ran:
                blas.gemm(out, a, a, accumulate=True)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.parametrize("dtype", ["float32", "int64", "bool"])
def test_a_cancelled_task_stops_inside_one_long_chunk(dtype):
    a, b = np.ones((900, 3000), dtype), np.ones((3000, 900), dtype)
    answers = iter([False, False, True])
    token = _events.watch.set(_events.Watch(lambda: next(answers)))
    try:
        with pytest.raises(_events.Cancelled):
            panel_product([a], [b], dtype)
    finally:
        _events.watch.reset(token)


def test_a_chunk_cut_into_pieces_is_right_and_repeatable():
    a, b = np.random.default_rng(0).random((2, 900, 1700), dtype="float32")
    for right in (a.T, b.T):
        first = panel_product([a], [right], "float32")
        np.testing.assert_allclose(first, a @ right, rtol=1e-5)
        assert_same(panel_product([a], [right], "float32"), first)


def test_a_float_product_does_not_import_numba():
    script = """
import sys, numpy as np
from dask_ccam._kernels import panel_product
panel_product([np.ones((200, 200))], [np.ones((200, 200))], float)
assert "numba" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize("shape", [(6,), (3, 2)])
@pytest.mark.parametrize("dtype", ["int8", "bool", "float32"])
def test_add_blocks(count, shape, dtype):
    blocks = [np.asarray(40 * whole_numbers(shape, seed=seed)).astype(dtype) for seed in range(count)]
    before = np.stack(blocks)
    total = add_blocks(blocks, dtype)
    assert_same(total, before.sum(axis=0, dtype=dtype))
    assert_same(np.stack(blocks), before)
    assert not any(np.shares_memory(total, block) for block in blocks)


def test_add_blocks_does_not_broadcast():
    with pytest.raises(ValueError, match="shapes"):
        add_blocks([np.ones((2, 2)), np.ones((1, 2))], float)
