"""A function's degree is proved by following what it does, not by sampling it."""

import numpy as np
import pytest

from dask_ccam._codes.degree import NotPolynomial, evaluate_polynomial

rng = np.random.default_rng(0)
BLOCK, W = rng.random((5, 4)) + 1, rng.random(3)


def in_place(b):
    b *= 2
    b += b * b
    return b


def through_a_view(b):
    column = b.T[0]
    column *= column
    return b


def filled_in(b):
    out = np.zeros_like(b)
    for index, row in enumerate(b):
        out[index] = row * row[0]
    return out


def through_out(b):
    out = np.empty_like(b[:4])
    np.dot(b.T, b, out=out)
    return out


POLYNOMIALS = [
    (1, lambda b: -b[::2, None] / 3 + 1),
    (1, lambda b: b - b.mean(axis=0, keepdims=True)),
    (1, lambda b: np.fft.fft(b).conj().real),
    (1, lambda b: np.where(np.arange(4) > 1, b, 0).astype("f4").reshape(np.shape(b)[::-1])),
    (1, lambda b: np.add.reduce(np.add.outer(b[0], b[1]))),
    (2, lambda b: b.T @ b / len(b)),
    (2, lambda b: b[:, 1:].T.dot(b[:, 1:] @ W - b[:, 0])),
    (2, lambda b: np.concatenate([b, np.square(b)], axis=1)),
    (2, lambda b: np.cov(b, rowvar=False) + b.var()),
    (2, lambda b: (b**2).sum()),
    (2, in_place),
    (2, through_a_view),
    (2, filled_in),
    (2, through_out),
    (3, lambda b: np.einsum("ij,ik,il->jkl", b, b, b)),
    (3, lambda b: np.polyval([1, 0, 2, 3], b)),
    (3, lambda b: np.polynomial.polynomial.polyval(b, [1, 0, 2, 3])),
    (3, lambda b: b ** np.arange(4.0)),
    (4, lambda b: np.linalg.matrix_power(np.linalg.multi_dot([b.T, b]), 2)),
]


@pytest.mark.parametrize(("degree", "func"), POLYNOMIALS)
def test_polynomials_give_their_plain_value_at_their_own_degree(degree, func):
    actual = evaluate_polynomial(func, BLOCK.copy(), degree)
    np.testing.assert_array_equal(actual, func(BLOCK.copy()), strict=True)
    with pytest.raises(NotPolynomial, match=f"degree {degree}, not"):
        evaluate_polynomial(func, BLOCK.copy(), degree - 1)


def catches_the_objection(b):
    try:
        return np.abs(b)
    except Exception:
        return b


def leaks_into_a_plain_array(b):
    total = np.zeros(b.shape)
    np.add(total, b, out=total)
    return b + np.abs(total)


# Most of these are linear wherever the block's values lie.
OTHERS = [
    np.abs,
    np.tanh,
    np.nan_to_num,
    np.linalg.norm,
    lambda b: np.maximum(b, 0),
    lambda b: b.clip(-1e9, 1e9),
    lambda b: np.where(b == -9999, 0, b),
    lambda b: np.where(b, b, 1),
    lambda b: b if b[0, 0] else -b,
    lambda b: b * np.sign(np.asarray(b)),
    lambda b: b * float(b[0, 0]),
    lambda b: 1 / b,
    lambda b: b / b[0],
    lambda b: b**0.5,
    lambda b: b**-1,
    lambda b: 2**b,
    lambda b: b % 7,
    lambda b: b.astype(int),
    lambda b: np.multiply.reduce(b),
    lambda b: np.average(b, weights=b),
    lambda b: np.polyval(b[0], b),
    lambda b: (b, b),
    catches_the_objection,
    leaks_into_a_plain_array,
]


@pytest.mark.parametrize("func", OTHERS)
def test_other_functions_are_refused(func):
    with pytest.raises(NotPolynomial):
        evaluate_polynomial(func, BLOCK.copy(), 9)
