"""Turn what the user passes into a Dask array, or say why not."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import Array
from dask.utils import typename

from dask_ccam._compat.arrays import meta_of
from dask_ccam._compat.expression_arrays import from_expression_array
from dask_ccam._products.client.product import Operand, chunk_kind


def as_array(x: Any, name: str) -> Array:
    is_lazy = isinstance(x, da.Array | Array)
    chunk_type = typename(type(meta_of(x) if is_lazy else x))
    if chunk_type.startswith("cupyx."):
        raise TypeError(f"{name} is of type {chunk_type}, and sparse chunks on a GPU are not supported")
    if not is_lazy:
        _refuse_missing_values(x, name)
        is_sparse = chunk_kind(chunk_type) == "sparse"
        x = da.from_array(x, chunks=-1, asarray=False) if is_sparse else da.asanyarray(x)
    return x if isinstance(x, Array) else from_expression_array(x)


def operand_of(x: Array) -> Operand:
    return Operand(x.name, x.chunks, x.dtype, chunk_kind(typename(type(meta_of(x)))))


def _refuse_missing_values(x: Any, name: str) -> None:
    for item in _python_items(x):
        if item is None:
            raise TypeError(f"{name} is or holds None, which is not a number")
        if item is not x and np.ma.is_masked(item):
            raise TypeError(
                f"{name} is a {type(x).__name__} that holds masked values, whose mask NumPy would drop. "
                "Pass one masked array, as np.ma.array makes."
            )


def _python_items(x: Any) -> Iterator[Any]:
    if isinstance(x, list | tuple):
        for item in x:
            if not isinstance(item, int | float | complex):
                yield from _python_items(item)
    elif type(x) is np.ndarray and x.dtype == object:
        yield from x.flat
    else:
        yield x
