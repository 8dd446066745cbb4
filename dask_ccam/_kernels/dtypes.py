"""The types that kernels compute in."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike


def working_dtype(dtype: DTypeLike) -> np.dtype:
    """The type in which partial sums of a `dtype` result are kept: float32 for float16, as in NumPy."""
    dtype = np.dtype(dtype)
    if dtype.char == "e":
        return np.dtype(np.float32)
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def unsigned(dtype: np.dtype) -> np.dtype:
    """The same bits as an integer type has, with overflow that a compiler may not assume away."""
    return np.dtype(f"u{dtype.itemsize}")
