"""The secret sharing and the fixed-point arithmetic, without a cluster."""

import itertools
import math
import os
from fractions import Fraction

import numpy as np
import pytest

from dask_ccam._codes.fixed_point import PRIMES, FixedPoint, primes_for, tolerance
from dask_ccam._codes.secret_sharing import SharingCode, codes_within, draw_masks
from dask_ccam._kernels.modular import EXACT_DEPTH, ModularProduct, Residues, centred, mix, reduce_block
from dask_ccam._private import plan as planning
from dask_ccam._private import shares
from dask_ccam._private.operands import RealProduct
from dask_ccam._private.plan import Parties, PrivatePlan
from dask_ccam._private.shares import Dealer

CODE = SharingCode(2, 2, 2, 1)


def answers_to(dealer):
    answers, products = {share: [] for share in range(dealer.plan.shares)}, {}
    for step in dealer.steps:
        coefficients = dealer.coefficients(step)
        for share in answers:
            product = products.setdefault(share, ModularProduct(*dealer.plan.block_shape[::2], step.prime))
            product.add(*dealer.share(share, step, coefficients))
            if step.last:
                answers[share].append(products.pop(share).result())
    return answers


def dealer_of(product, code, spares):
    return Dealer(
        FixedPoint.of(product.left, product.right, product.dtype), PrivatePlan(code, product.shape, spares)
    )


def multiply(a, b, code=CODE):
    product = RealProduct(a, b)
    dealer = dealer_of(product, code, 0)
    return product.result(dealer.decode(answers_to(dealer), range(code.needed)))


def assert_within_tolerance(result, a, b):
    """In rational arithmetic, which neither rounds nor overflows."""
    rational = np.vectorize(lambda value: Fraction(float(value)), otypes=[object])
    a, b = rational(a), rational(b)
    squared_norms = np.outer((a * a).sum(1), (b * b).sum(0))
    assert ((rational(result) - a @ b) ** 2 <= Fraction(tolerance(result.dtype)) ** 2 * squared_norms).all()


@pytest.mark.parametrize(
    ("code", "prime"),
    [
        (SharingCode(1, 1, 1, 1), 5),
        (SharingCode(2, 1, 2, 1), 11),
        (SharingCode(1, 2, 1, 1), 7),
        (SharingCode(1, 1, 1, 2), 7),
        (SharingCode(1, 1, 2, 2), 11),
        (SharingCode(1, 1, 1, 3), 11),
    ],
)
def test_any_t_shares_are_uniform_for_every_secret(code, prime, monkeypatch):
    """The dealer is given each secret with each choice of masks, side by side along the inner axis."""
    t, cuts = code.colluding, (code.rows, code.columns)
    for side in (0, 1):
        blocks = cuts[side] * code.inner
        cases = np.indices([prime] * (blocks + t)).reshape(blocks + t, -1)
        count = cases.shape[1]
        operands = [
            np.zeros((code.rows, code.inner * count), int),
            np.zeros((code.inner * count, code.columns), int),
        ]
        secret = cases[:blocks].reshape(cuts[side], -1)
        operands[side] = secret.T.copy() if side else secret.copy()
        monkeypatch.setattr(
            shares, "draw_masks", lambda _, out, masks=cases[blocks:]: out.assign(Residues.of(masks.ravel()))
        )
        plan = PrivatePlan(code, (code.rows, code.inner * count, code.columns), prime - 1 - code.needed)
        dealer = Dealer(FixedPoint(*operands, np.dtype(int), (prime,), None, None), plan)
        (step,) = dealer.steps
        coefficients = dealer.coefficients(step)
        seen = [
            dealer.share(share, step, coefficients)[side].integers().ravel() for share in range(plan.shares)
        ]
        assert np.abs(seen).max() == prime // 2
        for coalition in itertools.combinations(seen, t):
            views = np.ravel_multi_index(np.array(coalition) % prime, [prime] * t).reshape(prime**blocks, -1)
            assert (np.sort(views) == np.arange(prime**t)).all()


def test_masks_are_uniform_if_the_bytes_are(monkeypatch):
    prime, every_value = PRIMES[0], Residues.of(np.arange(2**22))
    supply = [every_value.low.tobytes() + every_value.high.tobytes(), bytes(3 * (2**22 - prime))]
    monkeypatch.setattr(os, "urandom", lambda count: supply.pop(0))
    draw_masks(prime, masks := Residues.empty(2**22))
    assert (masks.integers()[:prime] == np.arange(prime)).all()
    assert not supply and not masks.integers()[prime:].any(), "those past the prime are drawn again"


def test_no_mask_is_used_twice(monkeypatch):
    monkeypatch.setattr(planning, "_STEP_RESIDUES", 1)
    dealer = dealer_of(RealProduct(np.zeros((1, 768)), np.zeros((768, 1))), SharingCode(1, 1, 1, 2), 0)
    masks = [side.integers()[1:] for step in dealer.steps * 2 for side in dealer.coefficients(step)]
    starts = [tuple(mask.ravel()[:8]) for pair in masks for mask in pair]
    assert len(set(starts)) == len(starts) == 80


@pytest.mark.parametrize("colluding", [1, 2, 4])
def test_every_code_decodes_from_any_answers(colluding):
    rng = np.random.default_rng(colluding)
    a, b = rng.integers(-128, 128, (5, 7), np.int8), rng.integers(-128, 128, (7, 4), np.int8)
    for code in codes_within(2 * colluding + 9, colluding):
        m, p, q, t = code.rows, code.inner, code.columns, colluding
        assert code.needed == min((m + 1) * (p * q + t), (q + 1) * (m * p + t), 2 * (m * p * q + t)) - 1
        dealer = dealer_of(RealProduct(a, b), code, 2)
        answers = answers_to(dealer)
        for _ in range(3):
            basis = rng.permutation(len(answers))[: code.needed].tolist()
            assert (dealer.decode(answers, basis) == a @ b).all()
            assert dealer.agree(answers, basis)


def test_one_wrong_entry_in_any_answer_is_noticed():
    dealer = dealer_of(RealProduct(np.ones((4, 4)), np.ones((4, 4))), SharingCode(2, 1, 2, 1), 1)
    answers = answers_to(dealer)
    for answer in itertools.chain(*answers.values()):
        answer.low[1, 1] ^= 1
        assert not dealer.agree(answers, range(8))
        answer.low[1, 1] ^= 1
    del answers[8][2:]
    assert dealer.agree(answers, range(8))


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", ">u2", "i4", "u4", "i8", ">i8", "u8"])
def test_integers_are_exact_and_wrap(dtype):
    limits, rng = np.iinfo(dtype), np.random.default_rng(0)
    a, b = rng.integers(limits.min, limits.max, (2, 9, 9), np.dtype(dtype[-2:]), endpoint=True).astype(dtype)
    a[0], a[1], b[:, 0], b[:, 1] = limits.min, limits.max, limits.min, limits.max
    np.testing.assert_array_equal(multiply(a.T.copy().T, b), a @ b, strict=True)


@pytest.mark.parametrize("dtypes", ["??", "?b", "bB", "Qq", "if", "bf", "ee", "fd", "FF", "dF", "DD", "Dq"])
@pytest.mark.parametrize("shapes", [((3, 5), (5, 4)), ((5,), (5, 4)), ((3, 5), (5,)), ((5,), (5,))])
def test_types_and_shapes_follow_numpy(dtypes, shapes):
    rng = np.random.default_rng(1)
    a, b = (rng.integers(0, 3, shape).astype(dtype) for dtype, shape in zip(dtypes, shapes))
    a, b = (x + 1j * x[::-1] if x.dtype.kind == "c" else x for x in (a, b))
    result, expected = multiply(a, b, SharingCode(1, 2, 1, 1)), a @ b
    assert type(result) is type(expected)
    np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize(("dtype", "spread"), [("f8", 0), ("f8", 20), ("f8", 160), ("f4", 0), (">f4", 18)])
def test_floats_keep_their_bound_however_they_are_scaled(dtype, spread):
    rng = np.random.default_rng(spread)

    def scales(*shape):
        return 2.0 ** rng.integers(-spread, spread + 1, shape)

    for _ in range(6):
        inner = scales(12)
        a = (rng.normal(size=(5, 12)) * scales(5, 1) * inner * scales(5, 12)).astype(dtype)
        b = (rng.normal(size=(12, 5)) * scales(5) * inner[:, None] ** rng.choice([-1, 1])).astype(dtype)
        a[rng.random(a.shape) < 0.3] = a[0] = b[:, 1] = b[2] = 0
        assert_within_tolerance(multiply(a, b), a, b)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ([[1e308, -1.7e308], [1, 2]], [[1e-300, 3e-10], [2e-300, 1e-10]]),
        ([[5e-324, 1e-320], [1e-310, 0]], [[1e300, 3e299], [2e300, 0]]),
        ([[1e300, 1], [1e-300, 0]], [[1e-5, 0], [1, 3]]),
        ([[1, 0], [0, 1e30]], [[1e30, 1e-3], [0, 1]]),  # balancing would lose the entry 1e-3
        ([[0, 0], [0, 0]], [[1, 2], [3, 4]]),
    ],
)
def test_extreme_floats(a, b):
    a, b = np.array(a, float), np.array(b, float)
    assert_within_tolerance(multiply(a, b), a, b)


def test_small_features_with_large_weights_keep_their_digits():
    rng, scales = np.random.default_rng(0), 10.0 ** np.arange(-10, 10)
    a, b = rng.random((6, 20)) * scales, rng.random((20, 6)) / scales[:, None]
    np.testing.assert_allclose(multiply(a, b), a @ b, rtol=1e-14)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_long_sums_whose_roundings_all_go_one_way(dtype):
    a = np.full((1, 2**18), 1 - 2.0**-12, dtype)
    a[0, 1:] = 1e-10
    b = np.full((2**18, 1), 1 / 3, dtype)
    exact = math.fsum(a.ravel().astype(float) * float(b[0, 0]))
    error = abs(float(multiply(a, b, SharingCode(1, 1, 1, 1))[0, 0]) - exact)
    assert error <= tolerance(a.dtype) * np.linalg.norm(a) * np.linalg.norm(b)


def test_the_primes_are_prime_and_enough_for_any_length():
    assert all((prime % np.arange(2, 2049)).all() for prime in PRIMES)
    assert [len(primes_for(np.dtype(dtype), 3000)) for dtype in ("?", "i1", "i8", "f4", "f8")] == [
        1,
        2,
        7,
        3,
        5,
    ]
    assert all(primes_for(np.dtype(dtype), 10**10) for dtype in ("i8", "f8"))
    with pytest.raises(ValueError, match="too long"):
        primes_for(np.dtype("f8"), 10**11)


def test_the_kernels_are_exact_at_their_limits():
    prime, half = PRIMES[0], PRIMES[0] // 2
    values = np.array([[-(2**63), 2**63 - 1, -1, 2**31, 2**32 - 1, half, half + 1]])
    reduce_block(values, 0, 0, prime, out := Residues.empty(1, 7))
    assert not ((out.integers() - values.astype(object)) % prime).any()

    mix(Residues.of(np.full((511, 1), prime - 2)), [half] * 511, prime, out := Residues.empty(1))
    assert out.integers() == centred(511 * (prime - 2) * half, prime)

    product, depths = ModularProduct(1, 1, prime), (5, 2 * EXACT_DEPTH + 1, EXACT_DEPTH)
    for depth in depths:
        product.add(*(Residues.of(np.full(shape, half - 1)) for shape in ((1, depth), (depth, 1))))
    assert product.result().integers() == centred(sum(depths) * (half - 1) ** 2, prime)


def parties(hosts, memory=0):
    info = {"status": "running", "metrics": {}, "memory_limit": memory}
    return Parties.among({f"tcp://{host}:{i}": info | {"host": host} for i, host in enumerate(hosts)})


@pytest.mark.parametrize(
    ("shape", "cuts"),
    [((3000, 1000, 3000), (2, 1, 2)), ((20, 10**7, 20), (1, 3, 1)), ((20, 20, 20), (1, 1, 1))],
)
def test_the_plan_suits_the_shape(shape, cuts):
    assert PrivatePlan.fastest(shape, parties("a" * 9), 1, 1).code == SharingCode(*cuts, 1)


def test_the_plan_fits_the_workers_memory_or_is_refused():
    shape = (4000, 10, 4000)
    assert PrivatePlan.fastest(shape, parties("a" * 9, 2e8), 1, 1).code == SharingCode(2, 1, 2, 1)
    with pytest.raises(MemoryError, match="on each worker"):
        PrivatePlan.fastest(shape, parties("a" * 4, 2e8), 1, 1)


def test_hosts_count_where_there_are_several():
    assert [parties(hosts).spares(1, "auto") for hosts in ("aaa", "aaaa", "aabbcc", "abcd")] == [0, 1, 0, 1]
    with pytest.raises(ValueError, match=r"at least 3 hosts.* has 2"):
        parties("aaaabbbb").spares(1, "auto")
    with pytest.raises(ValueError, match="at most 256"):
        parties("a" * 300).spares(128, 0)
