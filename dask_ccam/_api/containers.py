"""Reach the Dask arrays inside xarray objects, tuples, lists and dicts."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any


def arrays_in(x: Any, caller: str) -> list[Any]:
    """Raises unless `x` is a Dask array, or something that could hold one."""
    if not (_is_array(x) or _is_xarray(x) or isinstance(x, tuple | list | dict)):
        raise TypeError(
            f"{caller} takes a Dask array, or an xarray object, tuple, list or dict of them, "
            f"not {type(x).__name__}"
        )
    found = []

    def note(array: Any) -> Any:
        found.append(array)
        return array

    map_arrays(note, x)
    return found


def map_arrays(func: Callable[[Any], Any], x: Any) -> Any:
    """`x` with `func` applied to each Dask array in it. It is `x` itself if none changes."""
    if _is_array(x):
        return func(x)
    if _is_xarray(x):
        return _map_variables(func, x)
    if not isinstance(x, tuple | list | dict):
        return x
    old = list(x.values() if isinstance(x, dict) else x)
    new = [map_arrays(func, item) for item in old]
    if all(a is b for a, b in zip(old, new)):
        return x
    if isinstance(x, dict):
        result = copy.copy(x)
        result.update(zip(x, new))
        return result
    return getattr(type(x), "_make", type(x))(new)  # a named tuple is built with _make


def _is_array(x: Any) -> bool:
    return all(hasattr(x, name) for name in ("__dask_graph__", "numblocks", "dtype")) and not _is_xarray(x)


def _is_xarray(x: Any) -> bool:
    return all(hasattr(type(x), name) for name in ("dims", "chunksizes", "__dask_graph__"))


def _variables(x: Any) -> list[Any]:
    if hasattr(type(x), "variables"):
        return list(x.variables.values())
    return [x.variable, *x.coords.variables.values()] if hasattr(type(x), "variable") else [x]


def _map_variables(func: Callable[[Any], Any], x: Any) -> Any:
    result, changed = x.copy(deep=False), False
    for variable in _variables(result):
        # Asking a variable without chunks for its data would read it from disk.
        if variable.chunks is not None and (data := map_arrays(func, variable.data)) is not variable.data:
            variable.data, changed = data, True
    return result if changed else x
