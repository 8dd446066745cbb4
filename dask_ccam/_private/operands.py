"""Check the operands of a private product, and bring them to real matrices on the client."""

from __future__ import annotations

from typing import Any

import numpy as np
from dask import is_dask_collection
from distributed import Future, futures_of

from dask_ccam._resident.client.array import CodedArray


def _computed_here(operand: Any, name: str) -> Any:
    """`operand` without Dask collections, which `np.asarray` would compute on the cluster."""
    if isinstance(operand, list | tuple):
        return [item if type(item) in (int, float) else _computed_here(item, name) for item in operand]
    if isinstance(operand, Future | CodedArray) or (is_dask_collection(operand) and futures_of(operand)):
        raise ValueError(
            f"{name} is on the cluster already, where the workers can see it. private_matmul takes NumPy "
            "arrays, and Dask arrays that are not persisted, scattered or encoded."
        )
    return operand.compute(scheduler="threads") if is_dask_collection(operand) else operand


def local_array(operand: Any, name: str) -> np.ndarray:
    """The operand's values. A Dask collection is computed in this process."""
    operand = _computed_here(operand, name)
    if isinstance(operand, np.ma.MaskedArray) or not (
        hasattr(operand, "__array__") or isinstance(operand, list)
    ):
        raise TypeError(f"{name} must be a dense NumPy or Dask array, not a {type(operand).__name__}")
    array = np.asarray(operand)
    if array.dtype.kind not in "biufc" or array.dtype.char in "gG":
        raise TypeError(f"{name} must hold bools, integers or floats of at most 64 bits, not {array.dtype}")
    if array.ndim not in (1, 2):
        raise ValueError(f"{name} must be a vector or a matrix, not of the shape {array.shape}")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} holds NaN or infinity, which a private product cannot represent")
    return array


class RealProduct:
    """`a @ b` as a product of two real matrices."""

    def __init__(self, a: np.ndarray, b: np.ndarray) -> None:
        if a.shape[-1] != b.shape[0]:
            raise ValueError(f"cannot multiply the shapes {a.shape} and {b.shape}: the inner lengths differ")
        self._shape = a.shape[:-1] + b.shape[1:]
        self.dtype = self._result_dtype = np.result_type(a.dtype, b.dtype).newbyteorder("=")
        self.left, self.right = np.atleast_2d(a), b if b.ndim == 2 else b[:, None]
        if self.dtype.kind == "c":
            self.dtype = np.finfo(self.dtype).dtype
            left, right = (np.ascontiguousarray(x, self._result_dtype) for x in (self.left, self.right))
            self.left = left.view(self.dtype)
            pairs = np.stack([right, 1j * right], axis=1)
            self.right = pairs.reshape(2 * len(right), right.shape[1]).view(self.dtype)
        self.shape = (*self.left.shape, self.right.shape[1])

    def result(self, real: np.ndarray) -> np.ndarray:
        return real.view(self._result_dtype).reshape(self._shape)[()]
