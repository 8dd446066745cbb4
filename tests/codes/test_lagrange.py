"""Lagrange decodes are right or refused."""

from itertools import combinations

import numpy as np
import pytest

from dask_ccam._codes import InaccurateDecode
from dask_ccam._codes.lagrange import LagrangeCode, decode, mix, tolerance


def gram(b):
    return b.conj().T @ b


def evaluations(code, func, blocks):
    return [*map(func, blocks), *(func(mix(code, i, blocks)) for i in range(code.k, code.n))]


def decode_without(code, values, target, lost):
    chosen = code.choose(target, [i for i in range(code.n) if i not in lost])
    return decode(code, target, chosen, [values[i] for i in chosen])


@pytest.mark.parametrize(("k", "degree", "redundancy"), [(8, 1, 1), (8, 2, 2), (3, 2, 2), (4, 3, 3)])
@pytest.mark.parametrize("dtype", ["f8", ">f8", "c16", "g"])
def test_every_pattern_of_losses_is_decoded(k, degree, redundancy, dtype):
    def func(b):
        return (b**degree).sum(axis=0) + 100

    code = LagrangeCode(k, degree, redundancy)
    blocks = np.random.default_rng(0).random((k, 6, 3)) * (1 + 2j if dtype == "c16" else 1)
    values = evaluations(code, func, list(blocks.astype(dtype)))
    for lost in combinations(range(code.n), redundancy):
        if lost[0] < k:
            np.testing.assert_allclose(decode_without(code, values, lost[0], lost), values[lost[0]], 1e-11)
    assert code.choose(0, range(1, code.needed)) is None


def test_the_amplification_is_the_worst_of_all_patterns():
    code = LagrangeCode(5, 2, 2)
    sums = [
        abs(code.decoding_weights(target, np.setdiff1d(range(code.n), lost))[0]).sum()
        for lost in combinations(range(code.n), 2)
        for target in lost
        if target < code.k
    ]
    assert code.amplification == pytest.approx(float(max(sums)))


@pytest.mark.parametrize("func", [np.tanh, lambda b: b**3, lambda b: b + np.random.default_rng().random()])
def test_the_spare_evaluation_exposes_other_functions(func):
    code = LagrangeCode(8, 2, 2)
    values = evaluations(code, func, list(np.random.default_rng(0).normal(size=(8, 10, 4))))
    with pytest.raises(InaccurateDecode):
        decode_without(code, values, 3, [3, 9])


def spoil(blocks, rng):
    """Make a block, a row, a column or an element far larger or smaller than the rest, or offset all."""
    places = [np.s_[0], np.s_[1], np.s_[0, 2], np.s_[1, 2], np.s_[1, :, 3], np.s_[:, :, 3], np.s_[1, 4, 4]]
    for _ in range(rng.integers(1, 3)):
        blocks[places[rng.integers(len(places))]] *= 10.0 ** rng.integers(-8, 9)
    return blocks + (10.0 ** rng.integers(1, 9) if rng.random() < 0.3 else 0)


@pytest.mark.parametrize("func", [gram, np.square, lambda b: b[:, 1:] - b[:, :-1], lambda b: b.var(axis=0)])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_decode_of_hard_data_is_within_tolerance_or_refused(func, dtype):
    code, rng, accepted = LagrangeCode(4, 2, 2), np.random.default_rng(0), 0
    for _ in range(150):
        with np.errstate(all="ignore"):
            values = evaluations(code, func, list(spoil(rng.normal(size=(4, 12, 10)), rng).astype(dtype)))
        try:
            decoded = decode_without(code, values, 0, [0, rng.integers(1, code.n)])
        except InaccurateDecode:
            continue
        accepted += 1
        size = abs(values[0])
        typical = np.minimum(np.median(size, 0, keepdims=True), np.median(size, -1, keepdims=True))
        assert (abs(decoded - values[0]) <= tolerance(dtype) * np.maximum(size, typical)).all()
    assert 20 < accepted < 140


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e300])
def test_values_that_are_not_finite_are_refused(bad):
    code, blocks = LagrangeCode(4, 2, 2), np.ones((4, 3, 3))
    blocks[2, 0, 0] = bad
    with np.errstate(all="ignore"), pytest.raises(InaccurateDecode):
        decode_without(code, evaluations(code, np.square, list(blocks)), 0, [0, 2])


@pytest.mark.parametrize("other", [np.ones(3), np.ones(2, "f4"), np.ma.ones(2), [1.0, 1.0]])
def test_unlike_blocks_are_not_mixed(other):
    with pytest.raises(InaccurateDecode):
        mix(LagrangeCode(2, 1, 1), 2, [np.ones(2), other])
