"""Turn a product's operands into integers, and the residues of their product back into numbers.

The primes depend on the dtype and the inner length alone, since the workers see them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dask_ccam._kernels.modular import PRIME_BITS, Residues, mix
from dask_ccam._kernels.pieces import bands

PRIMES = tuple(2**PRIME_BITS - gap for gap in (3, 17, 27, 33, 57, 87, 105, 113, 117))
_MAX_BITS = 62
_SAFE_EXPONENT = 1000


def tolerance(dtype: np.dtype) -> float:
    """The largest error of an entry, over the product of its row's and its column's norms."""
    return 1e-13 if np.finfo(dtype).bits == 64 else 1e-5


def primes_for(dtype: np.dtype, inner: int) -> tuple[int, ...]:
    """The fewest primes for a product of this dtype, with this inner length."""

    def suffice(primes: Sequence[int]) -> bool:
        if dtype.kind == "f":
            # Half is left for complex numbers and for the rounding of the result.
            return 2 * math.sqrt(inner) / 2 ** _bits(primes) <= tolerance(dtype) / 2
        largest = 1 if dtype.kind == "b" else 2 ** (8 * dtype.itemsize - 1)
        return math.prod(primes) > 2 * inner * largest**2

    for count in range(1, len(PRIMES) + 1):
        if suffice(PRIMES[:count]):
            return PRIMES[:count]
    raise ValueError(f"An inner length of {inner} is too long for a private product in {dtype}")


def _bits(primes: Sequence[int]) -> int:
    """Vectors with norms of 2**bits, and a little more from rounding, have a product that the primes hold."""
    return min(_MAX_BITS, int((math.log2(math.prod(primes)) - 1.5) / 2))


@dataclass(frozen=True, repr=False)
class FixedPoint:
    """Two int64 matrices, and the powers of two by which their product's rows and columns are too large."""

    left: np.ndarray
    right: np.ndarray
    dtype: np.dtype
    primes: tuple[int, ...]
    row_exponents: np.ndarray
    column_exponents: np.ndarray

    @classmethod
    def of(cls, a: np.ndarray, b: np.ndarray, dtype: np.dtype) -> FixedPoint:
        """`a` and `b` are finite, real and not empty. `dtype` is that of their product."""
        primes = primes_for(dtype, len(b))
        if dtype.kind != "f":
            # Signed and unsigned integers wrap alike, and the signed ones are smaller.
            signed = dtype if dtype.kind == "b" else np.dtype(f"i{dtype.itemsize}")
            left, right = (x.astype(signed, copy=False).astype(np.int64, order="C") for x in (a, b))
            return cls(left, right, dtype, primes, np.zeros(0, int), np.zeros(0, int))
        inner, *norms = _balance(a, b)
        rows, columns = (
            np.where(np.isfinite(logs), _bits(primes) - np.ceil(logs), 0).astype(int) for logs in norms
        )
        return cls(_rounded(a, rows, inner), _rounded(b, -inner, columns), dtype, primes, rows, columns)

    def restore(self, residues: Residues, rows: slice, columns: slice, out: np.ndarray) -> None:
        """Fill `out[rows, columns]` from its residues, one matrix for each prime. It overwrites them."""
        out = out[rows, columns]
        _to_mixed_radix(residues.reshape(len(self.primes), -1), self.primes)
        digits = residues.at(np.s_[:, : out.shape[0], : out.shape[1]]).integers()
        wrapped = _positional(digits, self.primes, np.int64)
        if self.dtype.kind != "f":
            out[...] = wrapped
            return
        # The low 64 bits are exact, so that whole numbers come out whole.
        wraps = np.rint((_positional(digits, self.primes, np.float64) - wrapped) / 2.0**64)
        out[...] = _scaled(
            wraps * 2.0**64 + wrapped, -self.row_exponents[rows], -self.column_exponents[columns]
        )


def _positional(digits: np.ndarray, primes: Sequence[int], dtype: type) -> np.ndarray:
    total: np.ndarray = digits[-1].astype(dtype)
    for digit, prime in zip(digits[-2::-1], primes[-2::-1]):
        total *= prime
        total += digit
    return total


def _to_mixed_radix(residues: Residues, primes: Sequence[int]) -> None:
    """Garner's algorithm. The digits are centred, so they give negative numbers too."""
    digit = Residues.empty(residues.low.shape[1])
    for i, prime in enumerate(primes[1:], 1):
        inverse = pow(math.prod(primes[:i]), -1, prime)
        mix(residues, [*(-math.prod(primes[:j]) * inverse % prime for j in range(i)), inverse], prime, digit)
        residues.at(i).assign(digit)


def _scaled(x: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """`x` in float64, times two to the power of its row's and its column's exponent."""
    if np.abs(rows).max() + np.abs(columns).max() > _SAFE_EXPONENT:
        return np.ldexp(x.astype(np.float64), np.add.outer(rows, columns).astype(np.intc))
    factors = np.multiply.outer(_power_of_two(rows), _power_of_two(columns))
    factors *= x
    return factors


def _power_of_two(exponents: np.ndarray) -> np.ndarray:
    return ((exponents.astype(np.int64) + 1023) << 52).view(np.float64)


def _rounded(x: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    out = np.empty(x.shape, np.int64)
    for band in bands(*x.shape):
        np.rint(_scaled(x[band], rows[band], columns), out=out[band], casting="unsafe")
    return out


def _largest(x: np.ndarray, axis: int) -> np.ndarray:
    return np.maximum(x.max(axis).astype(np.float64), -x.min(axis).astype(np.float64))


def _log_norms(x: np.ndarray, axis: int) -> np.ndarray:
    """The binary logarithms of the norms along an axis, without overflow or underflow."""
    exponents = np.frexp(_largest(x, axis))[1]
    squares = np.zeros(len(exponents))
    for band in bands(*x.shape):
        if axis == 1:
            part = _scaled(x[band], -exponents[band], np.zeros(x.shape[1], int))
            squares[band] = np.einsum("ij,ij->i", part, part)
        else:
            part = _scaled(x[band], np.zeros(band.stop - band.start, int), -exponents)
            squares += np.einsum("ij,ij->j", part, part)
    with np.errstate(divide="ignore"):
        return exponents + np.log2(squares) / 2


def _balance(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Exponents to move from the rows of `b` to the columns of `a`, and the logarithms of the norms then.

    That keeps the digits of a small feature with a large weight. It is done only if no entry's bound grows.
    """
    sizes = _largest(a, 0), _largest(b, 1)
    inner = np.where((sizes[0] > 0) & (sizes[1] > 0), (np.frexp(sizes[1])[1] - np.frexp(sizes[0])[1]) // 2, 0)
    before = _log_norms(a, 1), _log_norms(b, 0)
    if np.ptp(inner) > 2:
        after = (
            _log_norms(_scaled(a, np.zeros(len(a), int), inner), 1),
            _log_norms(_scaled(b, -inner, np.zeros(b.shape[1], int)), 0),
        )
        pairs = [(old[np.isfinite(old)], new[np.isfinite(old)]) for old, new in zip(before, after)]
        underflow = any(new.min() < -_SAFE_EXPONENT for _, new in pairs)
        if not underflow and sum((new - old).max() for old, new in pairs) <= 0:
            return inner, *after
    return np.zeros_like(inner), *before
