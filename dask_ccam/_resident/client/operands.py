"""Check what the user hands over."""

from __future__ import annotations

import math
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask.array.core import Array
from dask.utils import typename


def dense(value: Any, what: str) -> np.ndarray | Array:
    """A NumPy array, or a Dask array of NumPy chunks whose sizes are known."""
    chunk = value._meta if isinstance(value, Array) else value
    foreign = isinstance(value, Array) and not isinstance(chunk, np.ndarray | np.generic)
    if foreign or isinstance(chunk, np.ma.MaskedArray) or scipy.sparse.issparse(chunk):
        raise TypeError(f"{what} must be dense and unmasked, not {typename(type(chunk))}")
    if not isinstance(value, Array):
        lazy = hasattr(value, "__dask_graph__") and value.__dask_graph__() is not None
        return dense(da.asarray(value), what) if lazy else np.asarray(value)
    if math.isnan(value.size):
        raise ValueError(f"{what} has chunks of unknown size. Call compute_chunk_sizes() first.")
    return value


def require_codable(dtype: np.dtype) -> np.dtype:
    if dtype.kind not in "biufc" or dtype.char in "gG":
        raise TypeError(f"a CodedArray computes in bool, integer and float types up to 64 bits, not {dtype}")
    return dtype.newbyteorder("=")
