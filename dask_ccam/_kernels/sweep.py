"""The accuracy guard's kernel: thin products of a matrix and its magnitudes, both sides in one pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from dask_ccam._events import checkpoint
from dask_ccam._kernels.foreign import beside, is_sparse, to_host
from dask_ccam._kernels.jit import BackgroundKernel
from dask_ccam._kernels.product import panel_product

BUNDLE = 8  # vectors: one for the magnitudes, then those for the matrix itself
_STRIP_BYTES = 2**19
_STRIP_ROWS = 512  # the kernel adds rows one after another, so its rounding grows with their number
_WORTH_COMPILING = 2**24  # elements over all sweeps; it saves what loading costs on sixteen times as many

_kernel = BackgroundKernel("sweep_rows")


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
    if not height or not width:
        return from_left, from_right
    done = 0
    with np.errstate(all="ignore"):
        if kernel := _ready_kernel(matrix):
            done = height - height % 4
            for start in range(0, done, _STRIP_ROWS):
                rows = slice(start, min(start + _STRIP_ROWS, done))
                down, across = _sweep_compiled(kernel, matrix[rows], left[..., rows], right)
                from_left += down
                from_right[..., rows] = across
        if done < height:
            rest = matrix[done:] if done else matrix
            _sweep_by_products(rest, left[..., done:], right, from_left, from_right[..., done:])
    return from_left, from_right


def load_kernel(dtype: type[np.floating] | np.dtype = np.float64) -> None:
    """Compile the kernel for float32 or float64 now, or read it from the disk cache."""
    _kernel.load(_signature(np.dtype(dtype)))


def _signature(dtype: np.dtype) -> str:
    given, filled = f"Array({dtype}, 2, 'C', readonly=True)", f"{dtype}[:, ::1]"
    return f"void({given}, {given}, {given}, {filled}, {filled}, intp)"


def _ready_kernel(matrix: Any) -> Callable[..., None] | None:
    if type(matrix) is not np.ndarray or matrix.dtype not in (np.float32, np.float64):
        return None
    _kernel.missed(signature := _signature(matrix.dtype), matrix.size, _WORTH_COMPILING)
    return _kernel.ready(signature)


def _sweep_compiled(
    kernel: Callable[..., None], strip: np.ndarray, left: np.ndarray, right: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    height, width = strip.shape
    from_left = np.zeros((len(left) * BUNDLE, width), strip.dtype)
    from_right = np.zeros((len(right) * BUNDLE, height), strip.dtype)
    inputs = strip, left.reshape(-1, height), right.reshape(-1, width)
    kernel(*(np.require(x, requirements=("C", "A")) for x in inputs), from_left, from_right, BUNDLE)
    return from_left.reshape(-1, BUNDLE, width), from_right.reshape(-1, BUNDLE, height)


def _sweep_by_products(
    matrix: Any, left: np.ndarray, right: np.ndarray, from_left: np.ndarray, from_right: np.ndarray
) -> None:
    if is_sparse(matrix):
        matrix = matrix.copy()  # SciPy merges duplicate entries in place
    height, width = matrix.shape
    if len(left):
        signed = _product(left[:, 1:].reshape(-1, height), matrix)
        from_left[:, 1:] += signed.reshape(len(left), -1, width)
    if len(right):
        signed = _product(matrix, right[:, 1:].reshape(-1, width).T)
        from_right[:, 1:] = signed.T.reshape(len(right), -1, height)

    down, across = np.ascontiguousarray(left[:, 0].real), np.ascontiguousarray(right[:, 0].real)
    step = max(1, _STRIP_BYTES // matrix[0].nbytes) if isinstance(matrix, np.ndarray) else height
    # A worker's malloc would take each strip from the kernel anew.
    scratch = np.empty((step, width), matrix.real.dtype) if step < height else None
    for start in range(0, height, step):
        rows = slice(start, start + step)
        magnitudes = abs(matrix) if scratch is None else np.abs(matrix[rows], out=scratch[: height - start])
        if len(left):
            from_left[:, 0] += _product(down[:, rows], magnitudes)
        if len(right):
            from_right[:, 0, rows] = _product(magnitudes, across.T).T


def _product(a: Any, b: Any) -> np.ndarray:
    if is_sparse(a) or is_sparse(b):
        return panel_product([a], [b], a.dtype)
    if a.dtype.char in "gG":
        return a.dot(b)  # long doubles have no BLAS, and this loop is twice as fast as matmul's
    return to_host(beside(a, b) @ beside(b, a))
