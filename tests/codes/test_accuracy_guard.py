from itertools import combinations

import numpy as np
import pytest
from coded_groups import Rig, assert_within_bound
from hypothesis import given, settings
from hypothesis import strategies as st

from dask_ccam._codes import CODE_NAMES, InaccurateDecode, guard, refusal

FLOATS = [np.float32, np.float64, np.complex64, np.complex128]
INTEGERS = [np.int8, np.uint8, np.int16, np.int32, np.uint32, np.int64, np.uint64]
pytestmark = pytest.mark.filterwarnings("ignore:(invalid value|overflow) encountered")  # as NumPy warns
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=200)


def normal(rng, shape, dtype=np.float64):
    imaginary = 1j * rng.normal(size=shape) if np.dtype(dtype).kind == "c" else 0
    return (rng.normal(size=shape) + imaginary).astype(dtype)


@st.composite
def layouts(draw, codes=("rkrp",), most_parities=3):
    """Chunk sizes along the three axes, the options of a group, and the blocks that it loses."""
    code = draw(st.sampled_from(codes))
    heights, widths, inner = (draw(st.lists(st.integers(1, 7), min_size=1, max_size=3)) for _ in range(3))
    while refusal(code, len(heights), len(widths), 1, float):
        widths = widths[:-1]
    redundancy = draw(st.integers(1, most_parities))
    blocks = st.integers(0, len(heights) * len(widths) + redundancy - 1)
    lost = draw(st.sets(blocks, min_size=1, max_size=redundancy))
    return (heights, widths, inner), {"code": code, "redundancy": redundancy}, lost


def hostile_operands(rng, sizes, dtype, poisons):
    """Rows, columns and both sides of the inner axis scaled at will, with zeros and `poisons` thrown in."""
    heights, widths, inner = sizes
    reach = 100 if np.finfo(dtype).bits == 64 else 8

    def scales(chunks):
        spread = reach * rng.choice([0, 0, 0.02, 0.1, 1])
        by_chunk = rng.uniform(-spread, spread, len(chunks)).repeat(chunks)
        return 10 ** (by_chunk if rng.random() < 0.5 else rng.uniform(-spread, spread, sum(chunks)))

    shared = scales(inner)
    operands = []
    for outer, depth in ((heights, shared), (widths, 1 / shared if rng.random() < 0.5 else scales(inner))):
        x = normal(rng, (sum(outer), sum(inner)), dtype)
        x = ((abs(x) if rng.random() < 0.3 else x) * scales(outer)[:, None] * depth).astype(dtype)
        for zeros in (np.s_[: outer[0]], np.s_[-1], np.s_[:, -1], np.s_[: outer[0], : inner[0]]):
            if rng.random() < 0.1:
                x[zeros] = 0
        if rng.random() < 0.2:
            x[rng.random(x.shape) < 0.6] = 0
        operands.append(x)
    for poison in poisons:
        x = operands[rng.integers(2)]
        x.flat[rng.integers(x.size)] = poison
    return operands[0], operands[1].T.copy()


def check_the_promise(layout, dtype, poisons, seed):
    sizes, options, lost = layout
    a, b = hostile_operands(np.random.default_rng(seed), sizes, dtype, poisons)
    rig = Rig(a, b, *sizes, **options)
    for target, (rows, columns) in enumerate(rig.places):
        plain = rig.plain(target)
        decoded = rig.try_decode(target, lost)
        if decoded is None or decoded is plain:
            continue
        if rig.race.scheme.replicated:
            np.testing.assert_array_equal(np.isfinite(decoded), np.isfinite(plain))
        else:
            assert np.isfinite(plain).all() and np.isfinite(decoded).all()
            if not np.array_equal(decoded, plain):  # where a product underflows, NumPy itself is far off
                assert_within_bound(decoded, a[rows], b[:, columns])


promises = given(
    layouts(("rkrp", "rkrp", *CODE_NAMES)),
    st.sampled_from(FLOATS),
    st.just([]) | st.lists(st.sampled_from([np.nan, np.inf, -np.inf]), max_size=2),
    st.integers(0, 2**32),
)
test_what_the_guard_lets_through_keeps_the_promise = seeded(promises(check_the_promise))


@pytest.mark.slow
@settings(seeded, max_examples=3000)
@promises
def test_the_promise_at_length(layout, dtype, poisons, seed):
    check_the_promise(layout, dtype, poisons, seed)


@seeded
@given(layouts(CODE_NAMES, 5), st.sampled_from([*INTEGERS, bool]), st.integers(0, 2**32))
def test_integers_and_bool_are_numpys_bit_for_bit(layout, dtype, seed):
    (heights, widths, inner), options, lost = layout
    rng = np.random.default_rng(seed)
    low, high = (0, 1) if dtype is bool else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    a = rng.integers(low, high, (sum(heights), sum(inner)), dtype, endpoint=True)
    b = rng.integers(low, high, (sum(inner), sum(widths)), dtype, endpoint=True)
    rig = Rig(a, b, heights, widths, inner, **options)
    for target, place in enumerate(rig.places):
        np.testing.assert_array_equal(rig.decode(target, lost), (a @ b)[place], strict=True)


def square(dtype=np.float64):
    rng = np.random.default_rng(1)
    return normal(rng, (40, 60), dtype), normal(rng, (60, 40), dtype)


def assert_every_pair_decodes(a, b, inner=None):
    rig = Rig(a, b, [20, 20], [20, 20], inner)
    for lost in combinations(range(6), 2):
        for target, (rows, columns) in enumerate(rig.places):
            assert_within_bound(rig.decode(target, lost), a[rows], b[:, columns])


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("inner", [[60], [30, 30]])
def test_scaled_lines_are_decoded_not_recomputed(dtype, inner):
    a, b = square(dtype)
    reach = 70 if np.finfo(dtype).bits == 64 else 8
    rows, columns = 10 ** np.random.default_rng(2).uniform(-reach, reach, (2, 40))
    depth = 10 ** np.tile(np.linspace(-reach, reach, 30), 2)
    a, b = a * rows[:, None] * depth, b * columns / depth[:, None]
    assert_every_pair_decodes(a.astype(dtype), b.astype(dtype), inner)


def test_a_short_first_chunk_does_not_decide_the_scales():
    assert_every_pair_decodes(*square(), [0, 1, 59])


def test_a_huge_column_that_meets_a_zero_row_does_no_harm():
    a, b = square()
    a[:20, 7], b[7] = 1e30, 0
    assert_every_pair_decodes(a, b)


def test_inputs_near_the_largest_float():
    a, b = square()
    assert_every_pair_decodes(a * 1e305, b * 1e-300)
    rig = Rig(np.sign(a) * 1.7e308, b * 1e-300, [20, 20], [20, 20])
    assert np.isfinite(rig.plain(0)).all()
    with pytest.raises(InaccurateDecode, match="overflow"):
        rig.decode(0, {0})


def test_zero_lines_and_blocks_come_back_exact():
    a, b = square()
    a[3] = b[:, 5] = a[20:] = 0
    rig = Rig(a, b, [20, 20], [20, 20])
    decoded = rig.decode(0, {0, 3})
    for zeros in (decoded[3], decoded[:, 5], rig.decode(3, {0, 3})):
        assert zeros.tobytes() == bytes(zeros.nbytes)


@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_blocks_beside_nan_and_infinity_still_decode(poison):
    a, b = square()
    a[3, 9] = b[11, 4] = poison
    rig = Rig(a, b, [20, 20], [20, 20], [30, 30], panel=2)
    assert_within_bound(rig.decode(3, {0, 3}), a[20:], b[:, 20:])
    for target in range(3):
        with pytest.raises(InaccurateDecode, match="NaN or infinity"):
            rig.decode(target, {target})


def test_a_small_block_that_no_scaling_can_save_is_rejected():
    a, b = square()
    a[:20, 30:] = a[20:, :30] = 0
    b[:30, 20:] *= 1e-9
    b[30:, :20] *= 1e-9
    rig = Rig(a, b, [20, 20], [20, 20])
    assert_within_bound(rig.decode(0, {0}), a[:20], b[:, :20])
    with pytest.raises(InaccurateDecode, match="estimated error"):
        rig.decode(1, {1})


@pytest.mark.parametrize(
    ("dtype", "change"), [("f8", 1e-8), ("f4", 1), ("c16", 1e-8j), ("i8", 1), ("u8", 2**63), ("u1", 128)]
)
@pytest.mark.parametrize("chunk", [("a", 0, 0), ("b", 0, 0)])
def test_blocks_from_different_versions_of_an_input_are_rejected(dtype, change, chunk):
    a, b = (abs(10 * x).astype(dtype) for x in square())
    rig = Rig(a, b, [20, 20], [20, 20])
    rig.data[chunk] = rig.data[chunk].copy()
    rig.data[chunk][2:3, 3] += np.array(change, dtype) * (100 if dtype == "f4" else 1)
    with pytest.raises(InaccurateDecode):
        rig.decode(0, {0})


@pytest.mark.parametrize("where", [np.s_[4, 9], np.s_[4], np.s_[:, 9]])
def test_the_guard_finds_an_error_at_the_bound(where):
    a, b = map(abs, square())
    rows, columns = guard.sketch([[a]], [[b]], a.dtype)
    guard.certify(a @ b, rows[0, 0], columns[0, 0])
    error = np.zeros((40, 40))
    error[where] = 1
    relative = max((np.linalg.norm(error, axis=i) / np.linalg.norm(a @ b, axis=i)).max() for i in (0, 1))
    with pytest.raises(InaccurateDecode):
        guard.certify(a @ b + error * guard.BOUND * np.finfo(float).eps / relative, rows[0, 0], columns[0, 0])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("draw", ["random", "standard_normal"])
@pytest.mark.parametrize(("rows", "columns", "redundancy"), [(3, 2, 1), (2, 4, 2), (4, 4, 2), (2, 4, 3)])
def test_ordinary_data_is_hardly_ever_recomputed(dtype, draw, rows, columns, redundancy):
    sample = getattr(np.random.default_rng(3), draw)
    a, b = sample((rows * 30, 200), dtype), sample((200, columns * 30), dtype)
    rig = Rig(a, b, [30] * rows, [30] * columns, [100, 100], redundancy=redundancy)
    patterns = combinations(range(rows * columns + redundancy), redundancy)
    rejected = [rig.try_decode(t, lost) is None for lost in patterns for t in lost if t < rows * columns]
    assert np.mean(rejected) < 0.01
