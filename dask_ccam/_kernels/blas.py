"""`gemm` and `syrk` that accumulate in place and release the GIL.

`np.matmul` cannot add to its output, and the wrappers in `scipy.linalg.blas` hold the GIL and copy
strided operands. So the Fortran routines are called through ctypes.
"""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

PREFIXES = {"f": "s", "d": "d", "F": "c", "D": "z"}  # by dtype.char
MAX_EXTENT = 2**31 - 1  # of a dimension or a stride, in elements, that any BLAS can take
_ARGUMENT_COUNTS = {"gemm": 13, "syrk": 10}


def _address_in_numpy(name: str) -> int | None:
    """Find the OpenBLAS of NumPy's wheels, whose symbol names prove that its integers have 64 bits.

    It costs no import and no second thread pool. Windows does not search a library's dependencies for
    a symbol, so there this finds nothing and SciPy's BLAS is used, as with a NumPy built on MKL.
    """
    module = sys.modules.get("numpy._core._multiarray_umath") or sys.modules.get(
        "numpy.core._multiarray_umath"
    )
    try:
        library = ctypes.CDLL(getattr(module, "__file__", None))
    except (OSError, TypeError):
        return None
    for symbol in (f"scipy_{name}_64_", f"{name}_64_"):
        if hasattr(library, symbol):
            return ctypes.cast(getattr(library, symbol), ctypes.c_void_p).value
    return None


def _address_in_scipy(name: str) -> tuple[int, Any]:
    from scipy.linalg import cython_blas

    capsule = cython_blas.__pyx_capi__[name]
    get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
    get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    declaration = get_name(capsule)
    if b" int *" in declaration:
        return get_pointer(capsule, declaration), ctypes.c_int
    return get_pointer(capsule, declaration), _wide_scipy_integer()


def _wide_scipy_integer() -> Any:
    """A SciPy that can be built for either width hides it behind a typedef, and records the choice."""
    import scipy

    blas = scipy.show_config(mode="dicts")["Build Dependencies"]["blas"]
    return ctypes.c_int64 if blas.get("cython blas ilp64") else ctypes.c_int


@cache
def _routine(char: str, operation: str) -> tuple[Callable[..., None], Any]:
    """The function, and the ctypes type of its library's integers."""
    name = PREFIXES[char] + operation
    address = _address_in_numpy(name)
    address, integer = (address, ctypes.c_int64) if address else _address_in_scipy(name)
    prototype = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * _ARGUMENT_COUNTS[operation])
    return prototype(address), integer


def _layout(matrix: np.ndarray) -> tuple[bool, int] | None:
    """Whether the rows are contiguous (else the columns are) and how far apart; None if neither is."""
    size = matrix.itemsize
    for by_rows in (True, False):
        (count, length), (apart, step) = (
            (matrix.shape, matrix.strides) if by_rows else (matrix.shape[::-1], matrix.strides[::-1])
        )
        if step != size and length > 1:
            continue
        if count == 1:
            return by_rows, length
        if apart % size == 0 and length <= apart // size <= MAX_EXTENT:
            return by_rows, apart // size
    return None


def _readable(matrix: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, bool, int]:
    """`matrix` and its layout, copied only if BLAS cannot read it as it is."""
    layout = _layout(matrix) if matrix.dtype == dtype and matrix.flags.aligned else None
    if layout:
        return matrix, *layout
    if abs(matrix.strides[0]) < abs(matrix.strides[1]):
        return matrix.astype(dtype, order="F"), False, matrix.shape[0]
    return matrix.astype(dtype, order="C"), True, matrix.shape[1]


def _call(operation: str, dtype: np.dtype, *args: bytes | int | np.ndarray) -> None:
    call, integer = _routine(dtype.char, operation)
    call(
        *[
            ctypes.byref(integer(arg))
            if isinstance(arg, int)
            else arg
            if isinstance(arg, bytes)
            else arg.ctypes.data
            for arg in args
        ]
    )


def _check(out: np.ndarray, left: np.ndarray, right: np.ndarray) -> None:
    """BLAS would read and write out of bounds instead."""
    if left.shape[1] != right.shape[0] or out.shape != (left.shape[0], right.shape[1]):
        raise ValueError(f"cannot multiply shapes {left.shape} and {right.shape} into {out.shape}")
    if not out.flags.carray or not all(0 < extent <= MAX_EXTENT for extent in (*left.shape, *right.shape)):
        raise ValueError("BLAS needs a C-ordered output and dimensions from 1 to 2**31 - 1")


def gemm(out: np.ndarray, left: np.ndarray, right: np.ndarray, accumulate: bool) -> None:
    """Store `left @ right` in the C-ordered `out`, or add it."""
    _check(out, left, right)
    left, left_by_rows, left_stride = _readable(left, out.dtype)
    right, right_by_rows, right_stride = _readable(right, out.dtype)
    alpha, beta = np.array(1, out.dtype), np.array(accumulate, out.dtype)
    (rows, columns), inner = out.shape, left.shape[1]
    # Fortran sees each C-ordered matrix transposed, so it is asked for right.T @ left.T.
    flags = b"N" if right_by_rows else b"T", b"N" if left_by_rows else b"T"
    operands = right, right_stride, left, left_stride
    _call("gemm", out.dtype, *flags, columns, rows, inner, alpha, *operands, beta, out, columns)


def syrk(out: np.ndarray, right: np.ndarray, accumulate: bool) -> None:
    """Store the upper triangle of `right.T @ right` in the C-ordered `out`, or add it."""
    _check(out, right.T, right)
    right, by_rows, stride = _readable(right, out.dtype)
    alpha, beta = np.array(1, out.dtype), np.array(accumulate, out.dtype)
    inner, size = right.shape
    _call(
        "syrk", out.dtype, b"L", b"N" if by_rows else b"T", size, inner, alpha, right, stride, beta, out, size
    )
