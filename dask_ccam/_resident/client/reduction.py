"""`dask_ccam.map_reduce`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import dask
import numpy as np
from dask.array.core import Array
from dask.base import tokenize
from dask.delayed import Delayed

from dask_ccam._compat.task_spec import TaskRef
from dask_ccam._resident.client.partitions import Partitions
from dask_ccam._resident.client.placeholders import Gates
from dask_ccam._resident.spec import Reduce

_TRIAL_ROWS = 2


def map_reduce(
    func: Callable[..., Any], partitions: Partitions, *, args: Sequence[Any] = (), meta: Any = None
) -> Array:
    """The sum of ``func(*partition, *args)`` over resident row partitions, without waiting for stragglers.

    Every copy of a partition is mapped, so it takes ``redundancy + 1`` times the work of a plain sum.

    Parameters
    ----------
    func
        Any function that returns a number, or an array of the same shape for every partition. The arrays
        that it is given are read-only.
    partitions
        What :func:`replicate` returned.
    args
        More arguments for ``func``. Dask arrays, delayed values and futures among them are computed.
    meta
        An array with the shape and dtype of the result. Without it, ``func`` is tried once here, on two
        rows of zeros. A dtype or an empty array fixes only the type.

    Returns
    -------
    dask.array.Array
        A lazy array of one chunk.

    Examples
    --------
    >>> parts = replicate(X, y, redundancy=1)  # doctest: +SKIP
    >>> map_reduce(lambda X, y, w: X.T @ (X @ w - y), parts, args=(w,)).compute()  # doctest: +SKIP
    """
    if not callable(func):
        raise TypeError(f"func must be callable, not {type(func).__name__}")
    if not isinstance(partitions, Partitions):
        raise TypeError(
            f"partitions must come from dask_ccam.replicate, not be a {type(partitions).__name__}"
        )
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, as in args=(w,), not {type(args).__name__}")
    args = [_prepare(arg) for arg in args]
    shape, dtype = _describe_result(func, partitions, args, meta)
    known = None if any(map(math.isnan, shape)) else shape
    token = tokenize(partitions._lease, func, args, shape, dtype)
    gates = Gates(partitions._lease, "map-reduce", token, dtype)
    gates.add((0,) * len(shape), known or (), 0.0, Reduce(func, known, dtype), *map(_reference, args))
    return gates.array([[size] for size in shape], filter(dask.is_dask_collection, args))


def _prepare(arg: Any) -> Any:
    if isinstance(arg, Array):
        return arg if arg.npartitions == 1 else arg.rechunk(-1, method="tasks")
    if dask.is_dask_collection(arg) and not isinstance(arg, Delayed):
        return dask.delayed(arg)
    return arg.copy() if isinstance(arg, np.ndarray) else arg  # optimizers go on to overwrite theirs


def _reference(arg: Any) -> Any:
    if isinstance(arg, Array):
        return TaskRef((arg.name, *(0,) * arg.ndim))
    return TaskRef(arg.key) if isinstance(arg, Delayed) else arg


def _describe_result(
    func: Callable[..., Any], partitions: Partitions, args: list[Any], meta: Any
) -> tuple[tuple[Any, ...], np.dtype]:
    if meta is not None:
        meta = np.empty(0, meta) if isinstance(meta, type | str | np.dtype) else np.asarray(meta)
    if meta is None or meta.size == 0:
        try:
            trial = _try(func, partitions, args)
        except Exception as error:
            if meta is None:
                raise ValueError(
                    f"map_reduce could not find the result's shape and dtype by trying func on {_TRIAL_ROWS} "
                    f"rows of zeros: {error!r}. Pass meta=, an array like the result."
                ) from error
            return (math.nan,) * meta.ndim, _sum_dtype(meta.dtype)
        return trial.shape, _sum_dtype((trial if meta is None else meta).dtype)
    return meta.shape, _sum_dtype(meta.dtype)


def _try(func: Callable[..., Any], partitions: Partitions, args: list[Any]) -> np.ndarray:
    if any(isinstance(arg, Delayed | TaskRef) for arg in args):
        raise TypeError("the value of a delayed argument or a future is not known yet")
    rows = (np.zeros((_TRIAL_ROWS, *empty.shape[1:]), empty.dtype) for empty in partitions._empties)
    values = (np.zeros(arg.shape, arg.dtype) if isinstance(arg, Array) else _prepare(arg) for arg in args)
    with np.errstate(all="ignore"):
        return np.asarray(func(*rows, *values))


def _sum_dtype(dtype: np.dtype) -> np.dtype:
    if dtype.kind not in "biufcm":
        raise TypeError(f"func must return numbers that can be added, not values of dtype {dtype}")
    return np.dtype(np.intp) if dtype.kind == "b" else dtype
