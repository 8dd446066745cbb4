"""Sums of matrix products in the four BLAS types."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dask_ccam._kernels import blas
from dask_ccam._kernels.pieces import Pair, blas_depth, pieces

_TILE = 64
_BELOW_DIAGONAL = np.tri(_TILE, k=-1, dtype=bool)


def float_product(out: np.ndarray, pairs: Sequence[Pair]) -> None:
    """Fill `out` with the sum of the pairs' products. Operands of other types are cast piece by piece."""
    symmetric = is_symmetric(pairs)
    for index, (left, right) in enumerate(pieces(pairs, blas_depth(*out.shape))):
        if symmetric:
            blas.syrk(out, right, accumulate=index > 0)
        else:
            blas.gemm(out, left, right, accumulate=index > 0)
    if symmetric:
        _mirror_upper_triangle(out)


def is_symmetric(pairs: Sequence[Pair]) -> bool:
    return all(_is_transpose(left, right) for left, right in pairs)


def _is_transpose(left: np.ndarray, right: np.ndarray) -> bool:
    return (
        left.shape == right.shape[::-1]
        and left.strides == right.strides[::-1]
        and left.dtype == right.dtype
        and left.ctypes.data == right.ctypes.data
    )


def _mirror_upper_triangle(out: np.ndarray) -> None:
    for start in range(0, len(out), _TILE):
        stop = start + _TILE
        out[stop:, start:stop] = out[start:stop, stop:].T
        corner = out[start:stop, start:stop]
        np.copyto(corner, corner.T, where=_BELOW_DIAGONAL[: len(corner), : len(corner)])
