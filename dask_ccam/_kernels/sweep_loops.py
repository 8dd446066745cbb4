"""The compiled form of `sweep`. Importing this module imports numba."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import njit, uintp

# Sums may be reordered, so that they vectorise, but NaN and infinity keep their meaning.
_helper = njit(fastmath={"reassoc", "contract"}, nogil=True, error_model="numpy")
_TILE = 512  # columns; four rows of them stay in the L1 cache while every vector meets them


@_helper
def _from_left(x: Any, i: Any, start: Any, stop: Any, vectors: Any, v: Any, out: Any, absolute: Any) -> None:
    """Add rows i to i + 3, weighed by vectors v and v + 1."""
    p0, p1, p2, p3 = vectors[v, i], vectors[v, i + 1], vectors[v, i + 2], vectors[v, i + 3]
    q0, q1, q2, q3 = vectors[v + 1, i], vectors[v + 1, i + 1], vectors[v + 1, i + 2], vectors[v + 1, i + 3]
    for j in range(start, stop):
        a, b, c, d = x[i, j], x[i + 1, j], x[i + 2, j], x[i + 3, j]
        out[v + 1, j] += q0 * a + q1 * b + q2 * c + q3 * d
        if absolute:
            a, b, c, d = abs(a), abs(b), abs(c), abs(d)
        out[v, j] += p0 * a + p1 * b + p2 * c + p3 * d


@_helper
def _from_right(x: Any, i: Any, start: Any, stop: Any, vectors: Any, v: Any, out: Any, absolute: Any) -> None:
    """Add the dot products of rows i to i + 3 with vectors v and v + 1."""
    p0 = p1 = p2 = p3 = q0 = q1 = q2 = q3 = x.dtype.type(0)
    for j in range(start, stop):
        a, b, c, d = x[i, j], x[i + 1, j], x[i + 2, j], x[i + 3, j]
        p, q = vectors[v, j], vectors[v + 1, j]
        q0, q1, q2, q3 = q0 + q * a, q1 + q * b, q2 + q * c, q3 + q * d
        if absolute:
            a, b, c, d = abs(a), abs(b), abs(c), abs(d)
        p0, p1, p2, p3 = p0 + p * a, p1 + p * b, p2 + p * c, p3 + p * d
    for row, (p, q) in enumerate(((p0, q0), (p1, q1), (p2, q2), (p3, q3))):
        out[v, i + row] += p
        out[v + 1, i + row] += q


def sweep_rows(
    x: np.ndarray,
    left: np.ndarray,
    right: np.ndarray,
    from_left: np.ndarray,
    from_right: np.ndarray,
    bundle: int,
) -> None:
    """Sweep the rows of `x`, whose count is a multiple of four. Each row of the others is one vector."""
    height, width = x.shape
    for i in range(0, height, 4):
        for first in range(0, width, _TILE):
            start, stop = uintp(first), uintp(min(first + _TILE, width))
            for v in range(0, len(right), 2):
                _from_right(x, i, start, stop, right, v, from_right, v % bundle == 0)
            for v in range(0, len(left), 2):
                _from_left(x, i, start, stop, left, v, from_left, v % bundle == 0)
