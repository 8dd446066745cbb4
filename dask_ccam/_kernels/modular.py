"""Arithmetic modulo primes under 2**22, done exactly in float64."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dask_ccam._kernels import blas
from dask_ccam._kernels.jit import lazy_kernel

PRIME_BITS = 22
EXACT_DEPTH = 2047  # products of two centred residues that a float64 can add to a third
_RUN = 1024  # sums that stay in the L1 cache


class Residues(NamedTuple):
    """Integers of three bytes each: `65536 * high + low`."""

    low: np.ndarray
    high: np.ndarray

    @classmethod
    def empty(cls, *shape: int) -> Residues:
        return cls(np.empty(shape, np.uint16), np.empty(shape, np.int8))

    @classmethod
    def of(cls, integers: np.ndarray) -> Residues:
        integers = integers.astype(np.int32)
        return cls(integers.astype(np.uint16), (integers >> 16).astype(np.int8))

    def at(self, index: Any) -> Residues:
        return Residues(self.low[index], self.high[index])

    def reshape(self, *shape: int) -> Residues:
        return Residues(self.low.reshape(shape), self.high.reshape(shape))

    def assign(self, other: Residues) -> None:
        self.low[...], self.high[...] = other

    def equals(self, other: Residues) -> bool:
        return np.array_equal(self.low, other.low) and np.array_equal(self.high, other.high)

    def integers(self) -> np.ndarray:
        values = np.left_shift(self.high, 16, dtype=np.int32)
        values |= self.low
        return values


def reduce_block(matrix: np.ndarray, top: int, left: int, prime: int, out: Residues) -> None:
    """Fill `out` from the block of an int64 `matrix` that has this corner. Past its edges are zeros."""
    _reduce_block(matrix, top, left, float(prime), float(centred(2**32, prime)), *out)


def mix(terms: Residues, weights: Sequence[int] | np.ndarray, prime: int, out: Residues) -> None:
    """Fill `out` with the centred sum of the first rows of `terms`, at most 512, times their weights."""
    _mix(*terms, centred(np.asarray(weights), prime).astype(np.float64), float(prime), *out)


def centred(values: Any, prime: int) -> Any:
    return (values + prime // 2) % prime - prime // 2


class ModularProduct:
    """A running sum of matrix products modulo a prime. It needs no compiler."""

    def __init__(self, rows: int, columns: int, prime: int) -> None:
        self._sum = np.zeros((rows, columns))
        self._prime = prime
        self._depth = 0

    def add(self, left: Residues, right: Residues) -> None:
        for start in range(0, len(right.low), EXACT_DEPTH):
            run = slice(start, start + EXACT_DEPTH)
            a, b = left.at(np.s_[:, run]).integers(), right.at(run).integers()
            if self._depth + len(b) > EXACT_DEPTH:
                self._reduce()
            blas.gemm(self._sum, a, b, accumulate=True)
            self._depth += len(b)

    def result(self) -> Residues:
        self._reduce()
        self._reduce()  # the quotient of a large sum may have been rounded the wrong way
        return Residues.of(self._sum)

    def _reduce(self) -> None:
        flat, step = self._sum.reshape(-1), 32 * _RUN
        for start in range(0, flat.size, step):
            part = flat[start : start + step]
            part -= self._prime * np.rint(part * (1 / self._prime))
        self._depth = 0


@lazy_kernel
def _reduce_block(
    matrix: np.ndarray, top: int, left: int, prime: float, word: float, low: np.ndarray, high: np.ndarray
) -> None:
    inverse = 1 / prime
    for row in range(low.shape[0]):
        lows, highs, filled = low[row], high[row], 0
        if top + row < matrix.shape[0]:
            values = matrix[top + row, left : left + lows.size]
            filled = values.size
            for i in range(filled):
                # By halves, as a float64 cannot hold an int64.
                lower = np.float64(np.int32(values[i] ^ 0x80000000)) + 2.0**31
                total = np.float64(np.int32(values[i] >> 32)) * word + lower
                residue = np.int32(total - prime * np.rint(total * inverse))
                lows[i], highs[i] = residue, residue >> 16
        lows[filled:] = 0
        highs[filled:] = 0


@lazy_kernel
def _mix(
    lows: np.ndarray, highs: np.ndarray, weights: np.ndarray, prime: float, low: np.ndarray, high: np.ndarray
) -> None:
    inverse, half = 1 / prime, prime / 2
    sums = np.empty(_RUN)
    for start in range(0, low.size, _RUN):
        stop = min(start + _RUN, low.size)
        sums[:] = 0.0
        for term in range(weights.size):
            weight, term_low, term_high = weights[term], lows[term, start:stop], highs[term, start:stop]
            for i in range(stop - start):
                sums[i] += weight * np.float64(np.int32((np.int32(term_high[i]) << 16) | term_low[i]))
        out_low, out_high = low[start:stop], high[start:stop]
        for i in range(stop - start):
            value = sums[i] - prime * np.rint(sums[i] * inverse)
            # One form for each residue: a second would tell something of the sum behind it.
            value = value - prime if value > half else value
            value = value + prime if value < -half else value
            residue = np.int32(value)
            out_low[i], out_high[i] = residue, residue >> 16
