import dask.array as da
import numpy as np
import pytest
from cluster_tools import ccam_cluster, totals, until
from coded_groups import assert_within_bound
from distributed import Event
from hypothesis import given, settings
from hypothesis import strategies as st
from test_accuracy_guard import FLOATS, hostile_operands, layouts

import dask_ccam
from dask_ccam._codes import CODE_NAMES
from dask_ccam._products import worker as chunk_functions
from dask_ccam.testing import lose_blocks

pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered")


def operands(dtype=np.float64):
    rng = np.random.default_rng(0)
    a, b = ((50 * rng.normal(size=shape)).astype(dtype) for shape in ((20, 80), (80, 14)))
    return a, b, da.from_array(a, (11, 40)), da.from_array(b, (40, 8))


def assert_right(result, a, b):
    if a.dtype.kind == "f":
        assert_within_bound(result, a, b)
    else:
        np.testing.assert_array_equal(result, a @ b, strict=True)


@pytest.mark.parametrize("code", CODE_NAMES)
@pytest.mark.parametrize("dtype", [np.float64, np.int8, bool])
@pytest.mark.parametrize("lost", [[0, 1], [1, 4]])
def test_every_code_under_lose_blocks(code, dtype, lost):
    a, b, x, y = operands(dtype)
    with lose_blocks(lost):
        assert_right(dask_ccam.matmul(x, y, code=code, redundancy=2).compute(scheduler="sync"), a, b)


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(
    layouts(("rkrp", "rkrp", *CODE_NAMES)),
    st.sampled_from(FLOATS),
    st.lists(st.sampled_from([np.nan, np.inf, -np.inf]), max_size=2),
    st.integers(0, 2**32),
)
def test_the_promise_holds_whatever_is_lost(layout, dtype, poisons, seed):
    (heights, widths, inner), options, lost = layout
    a, b = hostile_operands(np.random.default_rng(seed), (heights, widths, inner), dtype, poisons)
    x, y = da.from_array(a, (tuple(heights), tuple(inner))), da.from_array(b, (tuple(inner), tuple(widths)))
    plain = dask_ccam.matmul(x, y, redundancy=0).compute(scheduler="sync")
    with lose_blocks(lost):
        result = dask_ccam.matmul(x, y, **options).compute(scheduler="sync")

    finite = np.isfinite(plain)
    np.testing.assert_array_equal(np.isfinite(result), finite)
    if np.isfinite(a).all() and np.isfinite(b).all() and not finite.all():
        return  # what an overflowing sum gives depends on its order
    if result.dtype.kind == "f":
        np.testing.assert_array_equal(result[~finite], plain[~finite])
    size = np.where(finite, abs(a).astype(np.longdouble) @ abs(b), 0)
    added = np.where(finite, abs(result - plain), 0).astype(np.longdouble)
    info = np.finfo(dtype)
    for axis in (0, 1):
        allowed = 1000 * info.eps * np.linalg.norm(size, axis=axis) + 100 * info.smallest_subnormal
        assert (np.linalg.norm(added, axis=axis) <= allowed).all()


def test_nan_and_infinity_spread_as_in_numpy():
    a, b, _, _ = operands()
    a[2, 3], a[4, 50], b[7, 1], b[50, 2] = np.nan, np.inf, -np.inf, 0
    for lost in range(4):
        with lose_blocks([lost]):
            product = dask_ccam.matmul(da.from_array(a, (11, 40)), da.from_array(b, (40, 8)), redundancy=1)
            np.testing.assert_allclose(product.compute(scheduler="sync"), a @ b, atol=1e-7)


def test_without_parity_the_order_of_the_tasks_changes_no_bit():
    a, b, _, _ = operands()
    product = dask_ccam.matmul(da.from_array(a, (11, 3)), da.from_array(b, (3, 8)), redundancy=0)
    assert len({product.compute(scheduler=name).tobytes() for name in ("sync", *["threads"] * 5)}) == 1


_multiply = chunk_functions.multiply


def _multiply_but_hold_the_first_block(lefts, rights, *rest):
    if lefts[0].shape[0] == 11 and rights[0].shape[1] == 8:
        Event("release").wait()
    return _multiply(lefts, rights, *rest)


@pytest.mark.parametrize(
    ("code", "dtype"), [*((code, np.float64) for code in CODE_NAMES), ("rkrp", np.int64), ("rkrp", bool)]
)
@ccam_cluster(nthreads=4, config={"ccam.rescue": False})
async def test_every_code_decodes_a_stuck_block_on_a_cluster(c, s, *workers, code, dtype, monkeypatch):
    monkeypatch.setattr(chunk_functions, "multiply", _multiply_but_hold_the_first_block)
    a, b, x, y = operands(dtype)
    try:
        assert_right(await c.compute(dask_ccam.matmul(x, y, code=code, redundancy=2)), a, b)
        await until(lambda: totals(s)["decoded_blocks"] >= 1)
    finally:
        await Event("release").set()
