"""A symmetric matrix as a vector of little over half its size: its upper triangle, in strips of rows."""

from __future__ import annotations

import itertools

import numpy as np

_STRIP = 32


def _strips(side: int) -> list[tuple[slice, slice]]:
    """Each strip's rows, and its place in the vector. A strip starts at the diagonal of its first row."""
    rows = [slice(start, min(start + _STRIP, side)) for start in range(0, side, _STRIP)]
    offsets = itertools.accumulate(((r.stop - r.start) * (side - r.start) for r in rows), initial=0)
    return list(zip(rows, itertools.starmap(slice, itertools.pairwise(offsets))))


def pack_triangle(matrix: np.ndarray) -> np.ndarray:
    strips = _strips(len(matrix))
    vector = np.empty(strips[-1][1].stop, matrix.dtype)
    for rows, place in strips:
        strip = matrix[rows, rows.start :]
        vector[place].reshape(strip.shape)[...] = strip
    return vector


def unpack_triangle(vector: np.ndarray, side: int) -> np.ndarray:
    matrix = np.empty((side, side), vector.dtype)
    for rows, place in _strips(side):
        strip = vector[place].reshape(-1, side - rows.start)
        matrix[rows, rows.start :] = strip
        matrix[rows.stop :, rows] = strip[:, len(strip) :].T
    return matrix
