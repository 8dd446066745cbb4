"""Convert to and from the arrays that Dask builds under `array.query-planning`."""

from __future__ import annotations

from typing import Any

import dask.array as da
from dask.array.core import Array
from dask.core import flatten

PRIVATE_NAMES = ("dask.array.core:Array._meta",)


def expression_arrays_are_on() -> bool:
    return da.Array is not Array


def from_expression_array(x: Any) -> Array:
    name = next(flatten(x.__dask_keys__()))[0]  # lowering may have changed it
    return Array(dict(x.__dask_graph__()), name, x.chunks, meta=x._meta)


def to_expression_array(x: Array) -> Any:
    rebuild, _ = da.ones(1).__dask_postpersist__()
    keys = list(flatten(x.__dask_keys__()))
    return rebuild(dict(x.dask.cull(keys)), x._meta, x.chunks, keys, "ccam-result")
