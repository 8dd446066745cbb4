"""Products of chunks that are not plain NumPy arrays: sparse, on a GPU, or of another library.

No library is imported to recognise its arrays: whoever holds one has imported it already.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np
from numpy.typing import DTypeLike


def _is_scipy_sparse(chunk: Any) -> bool:
    module = sys.modules.get("scipy.sparse")
    return hasattr(chunk, "nnz") and module is not None and module.issparse(chunk)


def _is_pydata_sparse(chunk: Any) -> bool:
    return hasattr(chunk, "nnz") and isinstance(chunk, getattr(sys.modules.get("sparse"), "SparseArray", ()))


def is_sparse(chunk: Any) -> bool:
    return _is_scipy_sparse(chunk) or _is_pydata_sparse(chunk)


def is_on_device(chunk: Any) -> bool:
    # Asked of the type, because the property itself may synchronise or raise.
    return hasattr(type(chunk), "__cuda_array_interface__")


def wait_for_device(result: Any) -> Any:
    """`result`, once it is computed. CuPy only launches its kernels, and a task is timed until it returns."""
    if is_on_device(result) and (cupy := sys.modules.get("cupy")):
        cupy.cuda.get_current_stream().synchronize()
    return result


def beside(array: Any, other: Any) -> Any:
    """`array`, moved to the GPU if `other` is there."""
    return np.asarray(array, like=other) if isinstance(array, np.ndarray) and is_on_device(other) else array


def in_type(chunk: Any, dtype: DTypeLike) -> Any:
    """Not every library's `astype` takes `copy=False`."""
    return chunk if chunk.dtype == dtype else chunk.astype(dtype)


def to_host(small: Any) -> np.ndarray:
    return small.get() if is_on_device(small) else small


def foreign_product(left: Any, right: Any, dtype: np.dtype) -> Any:
    """`left @ right` in `dtype`, computed by the chunks' own library."""
    if is_sparse(left) or is_sparse(right):
        return _sparse_product(left, right, dtype)
    left, right = beside(left, right), beside(right, left)
    left, right = in_type(left, dtype), in_type(right, dtype)
    if dtype.kind == "b" and is_on_device(left):
        return (left.astype(np.float32) @ right.astype(np.float32)) != 0
    return np.matmul(left, right)


def _sparse_product(left: Any, right: Any, dtype: np.dtype) -> Any:
    if _is_pydata_sparse(left) and _is_pydata_sparse(right):
        return (left.astype(dtype) @ right.astype(dtype)).astype(dtype)
    if left.ndim > 2 or right.ndim > 2:
        return _stacked_sparse_product(left, right, dtype)
    return _for_scipy(left, dtype) @ _for_scipy(right, dtype)


def _for_scipy(matrix: Any, dtype: np.dtype) -> Any:
    """SciPy's kernels need no compiling, which takes pydata/sparse seconds on each worker."""
    if _is_pydata_sparse(matrix):
        matrix = (matrix if hasattr(matrix, "to_scipy_sparse") else matrix.to_coo()).astype(dtype, copy=False)
        return matrix.to_scipy_sparse()
    if _is_scipy_sparse(matrix) and matrix.dtype != dtype:
        matrix = matrix.copy()  # astype() sorts and merges the entries of its input in place
    return matrix.astype(dtype, copy=False)


def _stacked_sparse_product(left: Any, right: Any, dtype: np.dtype) -> np.ndarray:
    stack = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
    out = np.empty((*stack, left.shape[-2], right.shape[-1]), dtype)
    for index in np.ndindex(stack):
        out[index] = _sparse_product(matrix_at(left, index), matrix_at(right, index), dtype)
    return out


def matrix_at(operand: Any, index: tuple[int, ...]) -> Any:
    """The matrix that broadcasting puts at `index` of a stack."""
    if operand.ndim <= 2:
        return operand
    stack = operand.shape[:-2]
    return operand[tuple(i if size > 1 else 0 for i, size in zip(index[-len(stack) :], stack))]
