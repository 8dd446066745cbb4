"""The code of one stripe of a resident array: k pieces of whole rows, stored as n blocks."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations
from math import comb

import numpy as np

from dask_ccam._codes.families import get_code, most_blocks
from dask_ccam._codes.storage_ring import slice_count

# The worst erasure pattern is found by trying them all.
_MAX_PATTERNS = 2000


@dataclass(frozen=True)
class StripeCode:
    """Blocks 0 to n - 1 are stored. Block n + j is a stand-in: a temporary plain copy of piece j."""

    name: str
    k: int
    n: int
    dtype: np.dtype
    fraction_bits: int = 0  # of a scaled float, those that decoding always gets right
    piece_rows: int = 0  # where they are given; otherwise a stripe is cut evenly

    @property
    def is_exact(self) -> bool:
        return self.dtype.kind in "biu"

    @property
    def is_systematic(self) -> bool:
        return self.is_exact or self.k == 1 or get_code(self.name, self.k, 1, self.n - self.k).systematic

    @property
    def generator(self) -> np.ndarray:
        """For floats, the weights of the pieces in every block, stand-ins included."""
        return _generator(self.name, self.k, self.n)

    def piece_of(self, index: int) -> int | None:
        """The piece of which that block is a plain copy, if it is one."""
        if index >= self.n:
            return index - self.n
        if self.k == 1:
            return 0
        return index if index < self.k and self.is_systematic else None

    def piece_height(self, rows: int) -> int:
        """The rows of a mix. A piece may have fewer, or none."""
        slices = slice_count(self.k, self.n) if self.is_exact else 1
        height = self.piece_rows or -(-rows // self.k)
        return -(-height // slices) * slices

    def basis(self, indices: Iterable[int], plain_only: bool = False) -> list[int] | None:
        """k of these blocks that determine the stripe, plain ones by preference, or None."""
        plain: dict[int, int] = {}
        coded: dict[int, None] = {}
        for index in indices:
            if (piece := self.piece_of(index)) is not None:
                plain.setdefault(piece, index)
            elif not plain_only:
                coded[index] = None
        chosen = [*plain.values(), *coded][: self.k]
        return chosen if len(chosen) == self.k else None

    def weights(self, basis: list[int]) -> np.ndarray:
        """For floats, W such that piece t is `sum_j W[t, j] * block[basis[j]]`."""
        return _inverse(self.generator[basis])


def widest_k(name: str, redundancy: int) -> int:
    k = most_blocks(name)
    while k > 1 and comb(k + redundancy, k) > _MAX_PATTERNS:
        k -= 1
    return k


@lru_cache(maxsize=256)
def stripe_code(name: str, width: int, redundancy: int, dtype: np.dtype) -> StripeCode:
    """The code for `width` workers. With too few for the redundancy, each gets a full copy."""
    k = max(1, width - redundancy)
    if k == 1 or dtype.kind in "biu":
        return StripeCode(name, k, width, dtype)
    return StripeCode(name, k, width, dtype, _fraction_bits(_generator(name, k, width)[:width], dtype))


def parity_dtype(dtype: np.dtype) -> np.dtype:
    """A mix of bools is a count, and float16 has too few digits to unmix."""
    return np.dtype({"?": np.uint8, "e": np.float32}.get(dtype.char, dtype))


@lru_cache(maxsize=256)
def _generator(name: str, k: int, n: int) -> np.ndarray:
    return np.vstack([get_code(name, k, 1, n - k).generator, np.eye(k)])


def _inverse(matrices: np.ndarray) -> np.ndarray:
    # Inverting the transpose keeps `inverse @ matrix - I` small, and that is the decode's error.
    return np.linalg.inv(matrices.swapaxes(-1, -2)).swapaxes(-1, -2)


def _fraction_bits(generator: np.ndarray, dtype: np.dtype) -> int:
    """From a bound on the error of encoding and decoding values below 1, whichever blocks are lost."""
    n, k = generator.shape
    bases = generator[np.array(list(combinations(range(n), k)))]
    inverses = _inverse(bases)
    rounding = (float(np.finfo(parity_dtype(dtype)).eps) + (2 * k + 2) * np.finfo(np.float64).eps) / 2
    errors = rounding * np.abs(inverses) @ np.abs(bases) + np.abs(inverses @ bases - np.eye(k))
    return max(0, int(-np.log2(2 * errors.sum(axis=-1).max())))
