"""The two steps of a blocked product: multiply a panel, add panels. This module picks the kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from dask_ccam._events import checkpoint
from dask_ccam._kernels import blas
from dask_ccam._kernels.dtypes import working_dtype
from dask_ccam._kernels.floats import float_product
from dask_ccam._kernels.foreign import beside, foreign_product, in_type, is_sparse, matrix_at, wait_for_device
from dask_ccam._kernels.integers import bool_product, integer_product
from dask_ccam._kernels.masked import is_masked, masked_product, masked_sum
from dask_ccam._kernels.pieces import Pair

Kernel = Callable[[np.ndarray, Sequence[Pair]], None]

_PLAIN = (np.ndarray, np.memmap)
# Below these sizes, setting a kernel up costs more than it saves.
_MIN_FLOAT_OUTPUT = 128 * 128
_MIN_INTEGER_MULTIPLICATIONS = 48**3
_MIN_INTEGER_SIDE = 4


def panel_product(lefts: Sequence[Any], rights: Sequence[Any], dtype: DTypeLike) -> Any:
    """The sum of `np.matmul(left, right, dtype=dtype)` over pairs of matrices or stacks, as a fresh array.

    For bool the sum is a logical or, and masked chunks follow `np.ma.dot`. A float16 result is rounded
    once, at the end; to add panels without rounding them first, ask for `working_dtype(dtype)`.
    """
    if len(lefts) != len(rights) or not len(lefts):
        raise ValueError(f"a panel needs pairs of chunks, not {len(lefts)} left and {len(rights)} right ones")
    working = working_dtype(dtype)
    pairs = list(zip(lefts, rights))
    if all(type(left) in _PLAIN and type(right) in _PLAIN for left, right in pairs):
        total = _dense_panel(pairs, working)
    else:
        total = None
        for left, right in pairs:
            checkpoint()
            if is_masked(left) or is_masked(right):
                product = masked_product(left, right, working, panel_product)
            else:
                product = foreign_product(left, right, working)
            total = product if total is None else _add(total, product, working)
    return wait_for_device(in_type(total, dtype))


def add_blocks(blocks: Sequence[Any], dtype: DTypeLike) -> Any:
    """The blocks added from first to last (for bool, their logical or), as a fresh array."""
    if not len(blocks):
        raise ValueError("there are no blocks to add")
    working = working_dtype(dtype)
    first, *rest = blocks
    if rest and type(first) is type(rest[0]) is np.ndarray:
        _require_same_shape(first, rest[0])
        total = np.add(first, rest.pop(0), dtype=working, casting="unsafe")
    else:
        total = first.astype(working)
    for block in rest:
        total = _add(total, block, working)
    return wait_for_device(in_type(total, dtype))


def _require_same_shape(total: Any, term: Any) -> None:
    if total.shape != term.shape:
        raise ValueError(f"cannot add blocks of shapes {total.shape} and {term.shape}")


def _add(total: Any, term: Any, dtype: np.dtype) -> Any:
    """`total + term`, in place where the types allow. `total` belongs to the caller."""
    _require_same_shape(total, term)
    if type(total) is np.ndarray and type(term) is np.ndarray:
        return np.add(total, term, out=total, dtype=dtype, casting="unsafe")
    if is_masked(total) or is_masked(term):
        return masked_sum(total, term, dtype)
    has_sparse = is_sparse(total) or is_sparse(term)
    total = beside(total, term) + in_type(beside(term, total), dtype)
    return np.asarray(total) if has_sparse and isinstance(total, np.matrix) else total


def _dense_panel(pairs: Sequence[Pair], dtype: np.dtype) -> Any:
    if kernel := _choose_kernel(pairs, dtype):
        out = np.empty(_result_shape(pairs), dtype)
        pairs = [(left, right) for left, right in pairs if left.shape[-1]]
        for index in np.ndindex(out.shape[:-2]):
            kernel(out[index], [(matrix_at(left, index), matrix_at(right, index)) for left, right in pairs])
        return out
    total = None
    for left, right in pairs:
        checkpoint()
        product = np.matmul(left, right, dtype=dtype, casting="unsafe")
        total = product if total is None else _add(total, product, dtype)
    return total


def _choose_kernel(pairs: Sequence[Pair], dtype: np.dtype) -> Kernel | None:
    """None where `np.matmul` is as good: for small or thin chunks, long doubles and objects."""
    left, right = pairs[0]
    rows, columns = left.shape[-2], right.shape[-1]
    kernel: Kernel
    if dtype.char in blas.PREFIXES:
        if rows * columns < _MIN_FLOAT_OUTPUT or min(rows, columns) == 1:
            return None
        kernel = float_product
    elif dtype.kind in "biu" and min(rows, columns) >= _MIN_INTEGER_SIDE:
        if rows * columns * max(a.shape[-1] for a, _ in pairs) < _MIN_INTEGER_MULTIPLICATIONS:
            return None
        kernel = bool_product if dtype.kind == "b" else integer_product
    else:
        return None
    if max(rows, columns) > blas.MAX_EXTENT or not any(a.size for a, _ in pairs):
        return None
    return kernel


def _result_shape(pairs: Sequence[Pair]) -> tuple[int, ...]:
    shapes = set()
    for left, right in pairs:
        if left.shape[-1] != right.shape[-2]:
            raise ValueError(f"cannot multiply chunks of shapes {left.shape} and {right.shape}")
        shapes.add((*np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1]))
    if len(shapes) > 1:
        raise ValueError(f"cannot add blocks of shapes {' and '.join(map(str, sorted(shapes)))}")
    return shapes.pop()
