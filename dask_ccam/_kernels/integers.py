"""Exact sums of integer and bool matrix products, which NumPy computes with a plain triple loop.

A float holds every integer up to a limit, so BLAS is exact, in whatever order it adds, as long as
the sum of the terms' magnitudes stays within that limit. Larger values go to a numba kernel.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from dask_ccam._kernels.dtypes import unsigned
from dask_ccam._kernels.floats import float_product
from dask_ccam._kernels.jit import BackgroundKernel
from dask_ccam._kernels.pieces import Pair, pieces

# Each float type, the largest magnitude up to which it is exact, and an integer type that holds that.
_EXACT_FLOATS = ((np.float32, 2**24, np.int32), (np.float64, 2**53, np.int64))
_MIN_DEPTH = 256  # with shorter runs, converting their sums costs more than BLAS saves
_WRAPPING_DEPTH = 128  # a tile of the right operand this deep stays in the L2 cache

_add_product = BackgroundKernel("add_wrapping_product")


def bool_product(out: np.ndarray, pairs: Sequence[Pair]) -> None:
    # A count may be rounded, but never to zero.
    counts = np.empty(out.shape, np.float32)
    float_product(counts, [(a.astype(bool, copy=False), b.astype(bool, copy=False)) for a, b in pairs])
    np.not_equal(counts, 0, out=out)


def integer_product(out: np.ndarray, pairs: Sequence[Pair]) -> None:
    """Fill `out` with the sum of the pairs' products, wrapping as its type does."""
    out[...] = 0
    total = out.view(unsigned(out.dtype))
    for left, right in pairs:
        left, right = _congruent(left, out.dtype), _congruent(right, out.dtype)
        largest_term = _magnitude(left) * _magnitude(right)
        if not largest_term:
            continue
        for floating, limit, whole in _EXACT_FLOATS:
            if (depth := limit // largest_term) >= min(_MIN_DEPTH, left.shape[1]):
                run = np.empty(out.shape, floating)
                for piece in pieces([(left, right)], depth):
                    float_product(run, [piece])
                    np.add(total, run.astype(whole), out=total, dtype=total.dtype, casting="unsafe")
                break
        else:
            _add_wrapping(total, left, right)


def _congruent(operand: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Integers that equal `operand.astype(dtype)` modulo the range of `dtype`."""
    if operand.dtype.kind in "biu" and operand.itemsize <= dtype.itemsize:
        return operand
    return operand.astype(dtype)


def _magnitude(operand: np.ndarray) -> int:
    return max(int(operand.max()), -int(operand.min()))


def wrapping_signature(dtype: np.dtype) -> str:
    return "void({0}[:, ::1], {0}[:, ::1], {0}[:, ::1])".format(unsigned(dtype))


def _add_wrapping(total: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    signature = wrapping_signature(total.dtype)
    for a, b in pieces([(left, right)], _WRAPPING_DEPTH):
        if kernel := _add_product.ready(signature):
            kernel(total, a.astype(total.dtype, order="C"), b.astype(total.dtype, order="C"))
        else:
            with _add_product.standing_in(signature):
                total += np.einsum(
                    "ik,jk->ij", a.astype(total.dtype, order="C"), b.T.astype(total.dtype, order="C")
                )
