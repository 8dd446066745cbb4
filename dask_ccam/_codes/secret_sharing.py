"""A polynomial code for a matrix product in a prime field, of which any t shares are uniform.

Each operand's blocks, and t random ones, are the coefficients of a polynomial. A share is the pair of
values at one point, and its answer is their product. The exponents put each block of the true product
alone on one coefficient of the product polynomial, which enough answers interpolate.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dask_ccam._kernels.modular import Residues

MAX_SHARES = 256
_FLOPS_PER_RESIDUE_SENT = 50  # what a worker computes while the client codes and sends one
_RESIDUES_PER_SHARE = 10_000  # as costly as the messages of one more worker

Shape = tuple[int, int, int]  # the rows, inner length and columns of a product


@dataclass(frozen=True)
class SharingCode:
    """How many ways each axis is cut, and how many shares together reveal nothing."""

    rows: int
    inner: int
    columns: int
    colluding: int

    def exponents(self) -> tuple[list[int], list[int]]:
        """For each operand: those of its blocks in row-major order, and then those of its masks."""
        row_step, column_step, left_mask, right_mask = self._layout()
        inner, masks = range(self.inner), range(self.colluding)
        left = [i * row_step + k for i in range(self.rows) for k in inner]
        right = [j * column_step + self.inner - 1 - k for k in inner for j in range(self.columns)]
        # Consecutive exponents give any t shares an invertible mix of the masks.
        return left + [left_mask + t for t in masks], right + [right_mask + t for t in masks]

    def _layout(self) -> tuple[int, int, int, int]:
        """The step between row blocks and between column blocks, and each side's first mask."""
        m, p, q, t = self.rows, self.inner, self.columns, self.colluding
        layouts = [
            (p, m * p + t, m * p, q * (m * p + t) - t),
            (q * p + t, p, m * (q * p + t) - t, q * p),
            (p, m * p, m * p * q, m * p * q),
        ]
        return min(layouts, key=lambda layout: layout[2] + layout[3])

    @property
    def needed(self) -> int:
        """How many answers decode."""
        return sum(self._layout()[2:]) + 2 * self.colluding - 1

    def block_shape(self, shape: Shape) -> Shape:
        return -(-shape[0] // self.rows), -(-shape[1] // self.inner), -(-shape[2] // self.columns)

    def share_weights(self, share: int, prime: int) -> list[list[int]]:
        """For each operand, what its blocks and masks are multiplied by."""
        return [[pow(_point(share), power, prime) for power in side] for side in self.exponents()]

    def decoding_weights(self, shares: Sequence[int], prime: int) -> np.ndarray:
        """For each block of the product, in row-major order, the mix of these answers that gives it."""
        row_step, column_step, _, _ = self._layout()
        blocks = np.ndindex(self.rows, self.columns)
        wanted = [i * row_step + j * column_step + self.inner - 1 for i, j in blocks]
        return _interpolation(shares, prime)[wanted]


def predicting_weights(shares: Sequence[int], others: Sequence[int], prime: int) -> np.ndarray:
    """For each of the other shares, the mix of these answers that gives its answer."""
    return _powers(others, len(shares), prime) @ _interpolation(shares, prime) % prime


def _point(share: int) -> int:
    return share + 1  # at 0 the masks would vanish


def _powers(shares: Sequence[int], count: int, prime: int) -> np.ndarray:
    return np.array([[pow(_point(share), power, prime) for power in range(count)] for share in shares])


def _interpolation(shares: Sequence[int], prime: int) -> np.ndarray:
    """The matrix that turns a polynomial's values into its coefficients."""
    count = len(shares)
    table = np.hstack([_powers(shares, count, prime), np.eye(count, dtype=np.int64)])
    for i in range(count):  # no pivot is zero, as each leading minor is a Vandermonde determinant
        pivot_row = table[i] * pow(int(table[i, i]), -1, prime) % prime
        table = (table - np.outer(table[:, i], pivot_row)) % prime
        table[i] = pivot_row
    return table[:, count:]


def codes_within(answers: int, colluding: int) -> Iterator[SharingCode]:
    """Every code that decodes from this many answers."""
    for rows in range(1, answers + 1):
        for columns in range(1, answers // rows + 1):
            for inner in range(1, answers // (rows * columns) + 1):
                if (code := SharingCode(rows, inner, columns, colluding)).needed <= answers:
                    yield code


def duration(code: SharingCode, shape: Shape, spares: int) -> int:
    """The time for one prime, in floating-point operations. The workers run at once; the client is alone."""
    rows, inner, columns = code.block_shape(shape)
    sent = (code.needed + spares) * (rows * inner + inner * columns + rows * columns + _RESIDUES_PER_SHARE)
    return 2 * rows * inner * columns + _FLOPS_PER_RESIDUE_SENT * sent


def draw_masks(prime: int, out: Residues) -> None:
    """Fill a flat `out` from the operating system's generator, with every residue equally likely."""
    count, ones = out.low.size, (1 << prime.bit_length()) - 1
    noise = os.urandom(3 * count)
    np.bitwise_and(np.frombuffer(noise, np.uint16, count), ones & 0xFFFF, out=out.low)
    np.bitwise_and(np.frombuffer(noise, np.int8, count, 2 * count), ones >> 16, out=out.high)
    # Taking remainders would favour the small residues, so what is too large is drawn again.
    rejected = np.flatnonzero(
        (out.high == prime >> 16) & (out.low >= prime & 0xFFFF) | (out.high > prime >> 16)
    )
    if rejected.size:
        draw_masks(prime, again := Residues.empty(rejected.size))
        out.low[rejected], out.high[rejected] = again
