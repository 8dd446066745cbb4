"""The accuracy guard's kernel: thin products of a matrix and its magnitudes, both sides in one pass."""

from __future__ import annotations

from typing import Any

import numpy as np

from dask_ccam._events import checkpoint
from dask_ccam._gamma.foreign import beside, is_on_device, is_sparse
from dask_ccam._gamma.product import panel_product

BUNDLE = 8  # vectors: one for the magnitudes, then those for the matrix itself
_STRIP_BYTES = 2**19


def sweep(matrix: Any, left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`left @ matrix` and `right @ matrix.T`, where a bundle's first vector meets `abs(matrix)` instead.

    `left` is (any, BUNDLE, height), `right` is (any, BUNDLE, width), and they and the results are NumPy
    arrays of the matrix's type. The order of the additions, and so the rounding, is unspecified.
    """
    checkpoint()
    if isinstance(matrix, np.ndarray) and abs(matrix.strides[0]) < abs(matrix.strides[1]):
        return sweep(matrix.T, right, left)[::-1]
    height, width = matrix.shape
    from_left = np.zeros((len(left), BUNDLE, width), left.dtype)
    from_right = np.zeros((len(right), BUNDLE, height), right.dtype)
    if height and width:
        with np.errstate(all="ignore"):
            _sweep_by_products(matrix, left, right, from_left, from_right)
    return from_left, from_right


def _sweep_by_products(
    matrix: Any, left: np.ndarray, right: np.ndarray, from_left: np.ndarray, from_right: np.ndarray
) -> None:
    if is_sparse(matrix):
        matrix = matrix.copy()  # SciPy merges duplicate entries in place
    height, width = matrix.shape
    if len(left):
        signed = _product(left[:, 1:].reshape(-1, height), matrix)
        from_left[:, 1:] = signed.reshape(len(left), -1, width)
    if len(right):
        signed = _product(matrix, right[:, 1:].reshape(-1, width).T)
        from_right[:, 1:] = signed.T.reshape(len(right), -1, height)

    down, across = np.ascontiguousarray(left[:, 0].real), np.ascontiguousarray(right[:, 0].real)
    step = max(1, _STRIP_BYTES // matrix[0].nbytes) if isinstance(matrix, np.ndarray) else height
    for start in range(0, height, step):
        rows = slice(start, start + step)
        magnitudes = abs(matrix[rows] if step < height else matrix)
        if len(left):
            from_left[:, 0] += _product(down[:, rows], magnitudes)
        if len(right):
            from_right[:, 0, rows] = _product(magnitudes, across.T).T


def _product(a: Any, b: Any) -> np.ndarray:
    if is_sparse(a) or is_sparse(b):
        return panel_product([a], [b], a.dtype)
    product = beside(a, b) @ beside(b, a)
    return product.get() if is_on_device(product) else product
