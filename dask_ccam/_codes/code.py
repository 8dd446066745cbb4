"""A linear code over the blocks of a product."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True, eq=False)
class Code:
    """Coded block b is `(sum_r left[b, r] A_r) @ (sum_c right[b, c] B_c)`.

    That is a mix of the k plain products `A_r @ B_c`, which are numbered in row-major order. The first k
    blocks of a systematic code are the plain products themselves.
    """

    left: np.ndarray  # n x rows
    right: np.ndarray  # n x columns
    systematic: bool

    def __post_init__(self) -> None:
        # Codes are cached and shared.
        self.left.flags.writeable = self.right.flags.writeable = False

    @property
    def n(self) -> int:
        return len(self.left)

    @property
    def k(self) -> int:
        return self.left.shape[1] * self.right.shape[1]

    @cached_property
    def generator(self) -> np.ndarray:
        """The n x k weights of the plain products in the coded blocks."""
        return khatri_rao(self.left, self.right)

    @cached_property
    def _norms(self) -> np.ndarray:
        return np.linalg.norm(self.generator, axis=1)

    def weights(self, arrived: Sequence[int]) -> np.ndarray | None:
        """W such that plain product t is `sum_j W[t, j] * block[arrived[j]]`, or None if too few arrived.

        Blocks beyond the k that are needed make the weights smaller.
        """
        blocks = np.asarray(arrived, dtype=np.intp)
        is_plain = (blocks < self.k) & self.systematic
        known, mixed = blocks[is_plain], blocks[~is_plain]
        missing = np.ones(self.k, dtype=bool)
        missing[known] = False

        weights = np.zeros((self.k, len(blocks)))
        weights[known, np.flatnonzero(is_plain)] = 1
        if missing.any():
            rows = self.generator[mixed] / self._norms[mixed, None]
            inverse = _left_inverse(rows[:, missing])
            if inverse is None:
                return None
            weights[np.ix_(missing, ~is_plain)] = inverse / self._norms[mixed]
            weights[np.ix_(missing, is_plain)] = -inverse @ rows[:, known]
        return weights

    def amplification(self, arrived: Sequence[int]) -> np.ndarray:
        """For each plain product, the factor by which decoding it multiplies rounding errors.

        It is the 2-norm of the decode weights when every generator row has norm 1.
        """
        weights = self.weights(arrived)
        if weights is None:
            return np.full(self.k, np.inf)
        return np.linalg.norm(weights * self._norms[list(arrived)], axis=1)


def khatri_rao(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """The Kronecker product of each row of `left` with the same row of `right`."""
    return (left[:, :, None] * right[:, None, :]).reshape(len(left), left.shape[1] * right.shape[1])


def _left_inverse(matrix: np.ndarray) -> np.ndarray | None:
    height, width = matrix.shape
    if height < width:
        return None
    try:
        # Solving the transposed system keeps `inverse @ matrix - I` small, and that is the decode's error.
        if height == width:
            return np.linalg.inv(matrix.T).T
        q, r = np.linalg.qr(matrix)
        return np.linalg.inv(r.T).T @ q.T if np.diagonal(r).all() and matrix.any(axis=0).all() else None
    except np.linalg.LinAlgError:
        return None
