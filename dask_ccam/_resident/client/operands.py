"""Check what the user hands over."""

from __future__ import annotations

import math
from typing import Any

import dask.array as da
import numpy as np
import scipy.sparse
from dask.array.core import Array
from dask.utils import typename

from dask_ccam._compat.arrays import meta_of


def dense(value: Any, what: str) -> np.ndarray | Array:
    """A NumPy array, or a Dask array of NumPy chunks whose sizes are known."""
    value = _as_array(value)
    chunk = meta_of(value) if isinstance(value, Array) else value
    if isinstance(chunk, np.ma.MaskedArray):
        raise TypeError(
            f"{what} must be dense and unmasked, not a masked array. Fill it first: "
            "with np.ma.filled(x, 0) or dask.array.ma.filled(x, 0), products are those of np.ma.dot."
        )
    if not isinstance(chunk, np.ndarray | np.generic):
        raise TypeError(f"{what} must be dense and unmasked NumPy data, not {typename(type(chunk))}")
    return _with_known_chunks(value, what) if isinstance(value, Array) else np.asarray(value)


def dense_or_sparse(value: Any, what: str) -> Any:
    """As `dense`, but SciPy's sparse matrices pass too, whole or as chunks."""
    value = _as_array(value)
    return _with_known_chunks(value, what) if is_sparse(value) else dense(value, what)


def is_sparse(value: Any) -> bool:
    return scipy.sparse.issparse(meta_of(value) if isinstance(value, Array) else value)


def _as_array(value: Any) -> Any:
    if isinstance(value, Array | np.ndarray) or scipy.sparse.issparse(value):
        return value
    lazy = hasattr(value, "__dask_graph__") and value.__dask_graph__() is not None
    if lazy or hasattr(value, "to_dask_array"):
        return da.asarray(value)
    # np.asarray would drop the masks of a list's rows, or of what a netCDF variable returns.
    converted = np.ma.asanyarray(value)
    return converted if np.ma.is_masked(converted) else np.asarray(converted)


def _with_known_chunks(value: Any, what: str) -> Any:
    if math.isnan(sum(value.shape)):
        raise ValueError(f"{what} has chunks of unknown size. Call compute_chunk_sizes() first.")
    return value


def require_codable(dtype: np.dtype) -> np.dtype:
    if dtype.kind not in "biufc" or dtype.char in "gG":
        raise TypeError(f"a CodedArray computes in bool, integer and float types up to 64 bits, not {dtype}")
    return dtype.newbyteorder("=")
