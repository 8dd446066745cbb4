"""The mathematics of resident arrays, without a cluster."""

from contextlib import suppress
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from resident_tools import assert_guarantee, sample

from dask_ccam._codes import CODE_NAMES, InaccurateDecode
from dask_ccam._codes.storage import encode_stripe, restore_stripe
from dask_ccam._codes.storage_code import stripe_code, widest_k
from dask_ccam._codes.storage_product import decode_product, multiply_block

DTYPES = ["f8", "f4", "f2", "c16", "c8", "i8", "u8", "i4", "u1", "?"]
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def encoded(a, width=8, redundancy=2, name="rkrp"):
    code = stripe_code(name, min(width, widest_k(name, redundancy) + redundancy), redundancy, a.dtype)
    return code, encode_stripe(a, code, range(code.n))


def product(blocks, code, rows, x):
    partials = {block.index: multiply_block(block, x, x.dtype) for block in blocks}
    out = np.empty((rows, x.shape[1]), x.dtype)
    decode_product([partials[i] for i in code.basis(partials)], code, out)
    return out


def awkward(rng, shape, dtype):
    """Scaled by row and by column over the widest range, with zeros here and there."""
    reach = 50 if np.finfo(dtype).bits == 64 else 4
    a = sample(rng, shape, dtype)
    for axis, size in enumerate(shape):
        scales = 10.0 ** (rng.uniform(-2, 2, size) * reach * rng.integers(2)) * (rng.random(size) > 0.1)
        a *= np.expand_dims(scales, 1 - axis)
    if rng.random() < 0.2:
        a[rng.random(shape) < 0.7] = 0
    return a


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("width, redundancy", [(8, 2), (4, 1), (7, 3), (3, 2)])
def test_any_k_blocks_give_the_stripe_and_its_product(dtype, width, redundancy):
    rng = np.random.default_rng(0)
    a, x = sample(rng, (41, 50), dtype), sample(rng, (50, 3), dtype)
    if dtype == "?":
        a &= rng.random(a.shape) < 0.05
    code, blocks = encoded(a, width, redundancy)
    for kept in combinations(blocks, code.k):
        assert restore_stripe(kept, code, len(a)).tobytes() == a.tobytes()
        assert_guarantee(product(kept, code, len(a), x), a, x)


@pytest.mark.parametrize("name", CODE_NAMES)
def test_every_code_restores_exactly(name):
    rng = np.random.default_rng(1)
    a = sample(rng, (40, 60), "f8")
    code, blocks = encoded(a, 6, 2, name)
    for kept in combinations(blocks, code.k):
        assert restore_stripe(kept, code, len(a)).tobytes() == a.tobytes()


@seeded
@given(st.integers(0, 2**32), st.sampled_from(DTYPES[:5]), st.integers(1, 30), st.integers(1, 9))
def test_arbitrary_bit_patterns_come_back(seed, dtype, rows, columns):
    """NaN with payloads, infinities, subnormals, -0.0 and the largest floats are all among them."""
    rng = np.random.default_rng(seed)
    a = np.frombuffer(rng.bytes(rows * columns * np.dtype(dtype).itemsize), dtype).reshape(rows, -1).copy()
    a[rng.random(a.shape) < 0.2] = rng.choice([0.0, -0.0, np.inf, -np.inf, np.nan])
    code, blocks = encoded(a, name=rng.choice(["rkrp", "polynomial"]))
    kept = [blocks[i] for i in rng.permutation(code.n)[: code.k]]
    assert restore_stripe(kept, code, rows).tobytes() == a.tobytes()


@settings(seeded, max_examples=400)
@given(st.integers(0, 2**32), st.sampled_from(["f8", "f4", "c16"]), st.sampled_from(CODE_NAMES))
def test_a_decoded_product_keeps_the_guarantee_or_is_refused(seed, dtype, name):
    rng = np.random.default_rng(seed)
    rows, inner, columns = rng.integers(1, 40), rng.integers(1, 60), rng.integers(1, 4)
    with np.errstate(all="ignore"):
        a, x = awkward(rng, (rows, inner), dtype), awkward(rng, (inner, columns), dtype)
    if rng.random() < 0.2:
        target = a if rng.random() < 0.5 else x
        target.flat[rng.integers(target.size)] = rng.choice([np.nan, np.inf, -np.inf])
    code, blocks = encoded(a, name=name)
    kept = [blocks[i] for i in rng.permutation(code.n)[: code.k]]
    try:
        result = product(kept, code, rows, x)
    except InaccurateDecode:
        stand_ins = encode_stripe(restore_stripe(kept, code, rows), code, range(code.n, code.n + code.k))
        result = product(stand_ins, code, rows, x)
    assert_guarantee(result, a, x)


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize("draw", ["random", "standard_normal"])
def test_ordinary_data_is_not_refused_whatever_its_row_scales(dtype, draw):
    rng = np.random.default_rng(2)
    a = (getattr(rng, draw)((600, 400)) * 10.0 ** rng.uniform(-8, 8, (600, 1))).astype(dtype)
    a[17] = 0
    x = getattr(rng, draw)((400, 1)).astype(dtype)
    code, blocks = encoded(a)
    for kept in combinations(blocks, code.k):
        assert_guarantee(product(kept, code, len(a), x), a, x)


def test_a_huge_column_that_meets_a_zero_is_accurate():
    rng = np.random.default_rng(3)
    a, x = rng.random((60, 200)), rng.random((200, 2))
    a[:, 5] *= 1e12
    x[5] = 0
    code, blocks = encoded(a)
    assert_guarantee(product(blocks[2:], code, len(a), x), a, x)


def test_an_exact_zero_beside_large_neighbours_is_refused():
    code, blocks = encoded(np.eye(12))
    with pytest.raises(InaccurateDecode):
        product(blocks[2:], code, 12, np.eye(12)[:, 5:6])


def test_a_nan_is_not_lost_to_an_operand_of_zeros():
    a = np.ones((12, 3))
    a[0, 0] = np.nan
    code, blocks = encoded(a)
    with pytest.raises(InaccurateDecode):
        product(blocks[2:], code, 12, np.zeros((3, 1)))


def test_a_long_sum_of_equal_terms_keeps_the_guarantee():
    a, x = np.full((12, 200_000), 0.1), np.full((200_000, 2), 0.7)
    code, blocks = encoded(a)
    assert_guarantee(product(blocks[2:], code, len(a), x), a, x)


def test_a_damaged_block_is_noticed():
    a = np.random.default_rng(4).random((12, 10))
    code, blocks = encoded(a)
    blocks[7].values[0, 0] += 1e-3
    with pytest.raises(InaccurateDecode, match="differs"):
        restore_stripe(blocks[2:], code, len(a))


@pytest.mark.parametrize("dtype", ["f8", "f4", "c16", "i8", "?"])
def test_six_of_eight_take_under_one_and_a_half_times_the_bytes(dtype):
    a = sample(np.random.default_rng(5), (900, 300), dtype)
    assert sum(block.__sizeof__() for block in encoded(a)[1]) < 1.5 * a.nbytes


def kernel_matrix(rng, size, features, gamma):
    points = rng.standard_normal((size, features))
    return np.exp(-gamma * ((points[:, None] - points) ** 2).sum(axis=-1)) + 10 * np.eye(size)


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize("width, redundancy", [(4, 1), (8, 2)])
@pytest.mark.parametrize("features, gamma", [(2, 0.5), (5, 0.2), (5, 0.5), (20, 0.05)])
def test_a_kernel_matrix_decodes_with_an_operand_of_mixed_signs(features, gamma, width, redundancy, dtype):
    rng = np.random.default_rng(6)
    a = kernel_matrix(rng, 900, features, gamma).astype(dtype)
    code, blocks = encoded(a, width, redundancy)
    refused, tries = 0, list(combinations(blocks, code.k))
    for kept in tries:
        x = rng.standard_normal((900, 1)).astype(dtype)
        try:
            assert_guarantee(product(kept, code, len(a), x), a, x)
        except InaccurateDecode:  # an outlier has next to nothing in its row, and may meet a small entry
            refused += 1
    assert refused <= len(tries) // 4


def test_a_repaired_plain_block_weighs_like_its_stripe():
    rng = np.random.default_rng(7)
    for a, weighs in ((kernel_matrix(rng, 300, 5, 0.5), True), (rng.random((300, 300)), False)):
        code, blocks = encoded(a)
        assert {block.weighs for block in (*blocks, *encode_stripe(a, code, [1]))} == {weighs}


@settings(seeded, max_examples=300)
@given(st.integers(0, 2**32), st.sampled_from(["f8", "f4"]), st.booleans())
def test_peaked_rows_keep_the_guarantee_or_are_refused(seed, dtype, complex_x):
    rng = np.random.default_rng(seed)
    rows, inner, columns = rng.integers(6, 40), rng.integers(20, 400), rng.integers(1, 4)
    a = np.exp(-rng.uniform(5, 60) * rng.random((rows, inner)) ** 0.3) * 10.0 ** rng.uniform(-3, 3, (rows, 1))
    a *= np.where(rng.random(a.shape) < rng.choice([0, 0.002, 0.05]), -1, 1) * rng.choice([-1, 1], (rows, 1))
    x = rng.standard_normal((inner, columns)) * 10.0 ** (rng.uniform(-1, 1, (inner, 1)) * rng.integers(8))
    a, x = a.astype(dtype), x.astype(dtype) * (1 + 2j if complex_x else 1)
    code, blocks = encoded(a, name=rng.choice(CODE_NAMES))
    with suppress(InaccurateDecode):
        result = product([blocks[i] for i in rng.permutation(code.n)[: code.k]], code, rows, x)
        assert_guarantee(result, a, x)
