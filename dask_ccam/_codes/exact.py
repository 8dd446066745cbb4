"""Codes that are exact in wrapping integers.

Only odd numbers can be divided by modulo 2**64, and no matrix of whole numbers with two parities has
only odd minors. So blocks are cut into slices, and a coefficient is a 0/1 matrix that mixes slices.
Modulo 2 these matrices are the elements of a finite field. A system that is solvable over that field
has an odd determinant, and so is solvable modulo every power of two.

Up to three parities, parity p weighs block (r, c) by (a**r * b**c) ** p, where a generates GF(2**d) and
acts on d row slices, and b generates GF(2**e) and acts on e column slices. With d and e coprime the
points a**r * b**c are distinct elements of GF(2**(d * e)), and the weight still splits into a left and a
right factor, so a parity costs one product. Beyond three, such Vandermonde rows have singular minors.
A Cauchy matrix has none, but does not split: a parity costs a product for each block of the shorter side.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from itertools import count, product
from math import gcd

import numpy as np

Term = tuple[np.ndarray, np.ndarray]  # rows x d x d for the left side, columns x e x e for the right

_MAX_VANDERMONDE = 3


@dataclass(frozen=True, eq=False)
class ExactCode:
    """A systematic code in which each parity is a sum of products of encoded sides."""

    parities: tuple[tuple[Term, ...], ...]

    @property
    def slices(self) -> tuple[int, int]:
        left, right = self.parities[0][0]
        return left.shape[1], right.shape[1]

    @cached_property
    def generator(self) -> np.ndarray:
        """The weights of the plain tiles in the parities' tiles, as [parity, tile, plain block, tile]."""
        tiles = self.slices[0] * self.slices[1]
        sums = [sum(np.einsum("rab,cxy->axrcby", *term) for term in terms) for terms in self.parities]
        return np.array(sums, np.uint64).reshape(len(sums), tiles, -1, tiles)

    def weights(self, target: int, arrived: Sequence[int]) -> np.ndarray:
        """Modulo 2**64, as [tile of a missing `target`, one of the k `arrived` blocks, its tile]."""
        _, tiles, k, _ = self.generator.shape
        blocks = np.array(arrived)
        missing = [block for block in range(k) if block not in arrived]
        rows = self.generator[blocks[blocks >= k] - k].reshape(-1, k, tiles)
        inverse = _inverse(rows[:, missing].reshape(len(rows), -1)).reshape(len(missing), tiles, -1)
        of_parities = inverse[missing.index(target)]
        weights = np.empty((tiles, len(blocks), tiles), np.uint64)
        weights[:, blocks >= k] = of_parities.reshape(tiles, -1, tiles)
        weights[:, blocks < k] = -np.einsum("ap,pbt->abt", of_parities, rows[:, blocks[blocks < k]])
        return weights


def products_per_parity(rows: int, columns: int, redundancy: int, parity: int) -> int:
    return 1 if redundancy <= _MAX_VANDERMONDE or parity == 0 else min(rows, columns)


@lru_cache(maxsize=64)
def get_exact_code(rows: int, columns: int, redundancy: int) -> ExactCode:
    if redundancy == 1:
        return ExactCode((((np.ones((rows, 1, 1), np.uint8), np.ones((columns, 1, 1), np.uint8)),),))
    build = _vandermonde if redundancy <= _MAX_VANDERMONDE else _cauchy
    return ExactCode(build(rows, columns, redundancy))


def _vandermonde(rows: int, columns: int, redundancy: int) -> tuple[tuple[Term, ...], ...]:
    choices = product(*(range(n.bit_length(), n.bit_length() + 3) for n in (rows, columns)))
    d, e = min((pair for pair in choices if gcd(*pair) == 1), key=lambda pair: pair[0] * pair[1])
    return tuple(
        ((_matrices(d, p * np.arange(rows)), _matrices(e, p * np.arange(columns))),)
        for p in range(redundancy)
    )


def _cauchy(rows: int, columns: int, redundancy: int) -> tuple[tuple[Term, ...], ...]:
    if rows < columns:
        return tuple(tuple(term[::-1] for term in terms) for terms in _cauchy(columns, rows, redundancy))
    degree = (rows * columns + redundancy - 1).bit_length()
    logs = np.zeros(2**degree, np.intp)
    logs[field_powers(degree)] = np.arange(2**degree - 1)
    points = redundancy + np.arange(rows * columns).reshape(columns, rows)
    picks = np.eye(columns, dtype=np.uint8)[:, :, None, None]
    # Block x has the weight x / (x + p), which makes parity 0 a plain sum.
    plain_sum = ((_matrices(degree, np.zeros(rows, np.intp)), np.ones_like(picks[0])),)
    others = (
        tuple((_matrices(degree, logs[x] - logs[x ^ p]), pick) for x, pick in zip(points, picks))
        for p in range(1, redundancy)
    )
    return (plain_sum, *others)


@cache
def field_powers(degree: int) -> np.ndarray:
    """Every power of a generator of GF(2**degree), as polynomials over GF(2) packed into integers."""
    size = 2**degree
    for modulus in count(size + 1, 2):
        powers = [1]
        while (power := min(2 * powers[-1], 2 * powers[-1] ^ modulus)) != 1:
            powers.append(power)
        if len(powers) == size - 1:
            break
    return np.array(powers)


def _matrices(degree: int, exponents: np.ndarray) -> np.ndarray:
    """For each exponent, the 0/1 matrix that multiplies by that power of the field's generator."""
    powers, bits = field_powers(degree), np.arange(degree)
    images = powers[(exponents[:, None] + bits) % len(powers)]
    return (images[:, None, :] >> bits[:, None] & 1).astype(np.uint8)


def _inverse(matrix: np.ndarray) -> np.ndarray:
    """Gauss-Jordan elimination modulo 2**64, on odd pivots."""
    size = len(matrix)
    work = np.hstack([matrix, np.eye(size, dtype=np.uint64)])
    for step in range(size):
        pivot = step + np.flatnonzero(work[step:, step] & np.uint64(1))[0]
        work[[step, pivot]] = work[[pivot, step]]
        row = work[step] * np.uint64(pow(int(work[step, step]), -1, 2**64))
        work -= work[:, step, None] * row
        work[step] = row
    return work[:, size:]
