"""An exact erasure code for wrapping integers, which commutes with a product on the right.

Each piece is cut into d row slices, and each slice of a parity is a sum of some of them. The sums are
a Cauchy matrix over GF(2^d), written in bits. Every system that decoding meets so has an odd
determinant, and an inverse modulo any power of two.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

_IRREDUCIBLE = {2: 0b111, 3: 0b1011, 4: 0b10011, 5: 0b100101, 6: 0b1000011}
_MODULUS = 2**64


def slice_count(k: int, n: int) -> int:
    return 1 if k == 1 or n - k <= 1 else (n - 1).bit_length()


def parity(pieces: Sequence[np.ndarray], index: int, n: int, height: int, dtype: np.dtype) -> np.ndarray:
    """Block `index` of n, with `height` rows. The first k are the pieces, padded with zeros."""
    k = len(pieces)
    d = slice_count(k, n)
    out = np.zeros((height, *pieces[0].shape[1:]), dtype)
    slices = [part for piece in pieces for part in _slices(piece, d, height)]
    for total, bits in zip(_slices(out, d, height), _generator(k, n)[index]):
        for column in np.flatnonzero(bits):
            total[: len(slices[column])] += slices[column]
    return out


def recover(
    known: Mapping[int, np.ndarray], parities: Mapping[int, np.ndarray], k: int, n: int
) -> dict[int, np.ndarray]:
    """The pieces that are not known, padded, from as many parities."""
    d = slice_count(k, n)
    like = next(iter(parities.values()))
    missing = tuple(j for j in range(k) if j not in known)
    pieces = [known.get(j, like[:0]) for j in range(k)]
    unsigned = np.dtype(f"u{like.itemsize}")
    remainders = [block - parity(pieces, i, n, len(like), like.dtype) for i, block in parities.items()]
    terms = [part for block in remainders for part in _slices(block.view(unsigned), d, len(like))]
    recovered = {j: np.zeros(like.shape, unsigned) for j in missing}
    totals = [part for piece in recovered.values() for part in _slices(piece, d, len(like))]
    for total, weights in zip(totals, _solver(k, n, missing, tuple(parities)).astype(unsigned)):
        for column in np.flatnonzero(weights):
            total += weights[column] * terms[column]
    return {j: piece.view(like.dtype) for j, piece in recovered.items()}


def _slices(piece: np.ndarray, d: int, height: int) -> list[np.ndarray]:
    return [piece[i * height // d : (i + 1) * height // d] for i in range(d)]


def _times(a: int, b: int, d: int) -> int:
    product = 0
    for bit in range(d):
        product ^= a * (b >> bit & 1)
        a = (a << 1) ^ (_IRREDUCIBLE[d] if a >> (d - 1) else 0)
    return product


@lru_cache(maxsize=64)
def _generator(k: int, n: int) -> np.ndarray:
    """n x d x kd: which slices of the pieces each slice of a block adds up."""
    d = slice_count(k, n)
    generator = np.ones((n, d, k * d), np.uint8)
    generator[:k] = np.eye(k * d).reshape(k, d, k * d)
    for i in range(k, n) if d > 1 else ():
        for j in range(k):
            # Scaling column j by k + j makes the first parity the plain sum.
            entry = next(e for e in range(2**d) if _times(e, i ^ j, d) == k ^ j)
            images = [_times(entry, 1 << column, d) for column in range(d)]
            generator[i, :, j * d : (j + 1) * d] = [
                [image >> row & 1 for image in images] for row in range(d)
            ]
    return generator


@lru_cache(maxsize=256)
def _solver(k: int, n: int, missing: tuple[int, ...], parities: tuple[int, ...]) -> np.ndarray:
    """The inverse modulo 2^64, by elimination on odd pivots."""
    d = slice_count(k, n)
    size = d * len(missing)
    system = _generator(k, n).reshape(n, d, k, d)[list(parities)][:, :, list(missing)].reshape(size, size)
    rows = np.hstack([system, np.eye(size, dtype=np.uint8)]).astype(np.uint64)
    for column in range(size):
        pivot = column + int(np.flatnonzero(rows[column:, column] & np.uint64(1))[0])
        rows[[column, pivot]] = rows[[pivot, column]]
        normal = rows[column] * np.uint64(pow(int(rows[column, column]), -1, _MODULUS))
        rows -= np.outer(rows[:, column], normal)
        rows[column] = normal
    return rows[:, size:]
