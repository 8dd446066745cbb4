"""`dask_ccam.map_reduce`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import dask
import numpy as np
from dask.array.core import Array
from dask.base import tokenize
from dask.core import flatten
from dask.delayed import Delayed

from dask_ccam._compat.arrays import graph_over
from dask_ccam._compat.task_spec import List, Task, TaskRef
from dask_ccam._kernels.sum_tree import sum_tree
from dask_ccam._resident.client.array import CodedArray
from dask_ccam._resident.client.lease import Lease
from dask_ccam._resident.client.partitions import Partitions
from dask_ccam._resident.client.placeholders import PlaceholderLayer
from dask_ccam._resident.client.stepped import Shortcut, SteppedArray, SteppedDelayed
from dask_ccam._resident.records import RecordFormat, is_nested, map_leaves
from dask_ccam._resident.spec import ReduceRequest
from dask_ccam._resident.steps.kinds import ReduceStep
from dask_ccam._resident.worker import add_up, map_partitions

_TRIAL_ROWS = 2
_FAN_IN = 16


def map_reduce(
    func: Callable[..., Any], partitions: Partitions, *, args: Sequence[Any] = (), meta: Any = None
) -> Array | Delayed:
    """The sum of ``func(*partition, *args)`` over resident row partitions, without waiting for stragglers.

    Every copy of a partition is mapped, so it takes ``redundancy + 1`` times the work of a plain sum.

    Parameters
    ----------
    func
        Any function that returns a number, an array, or tuples and dicts of those, alike for every
        partition. The arrays that it is given are read-only.
    partitions
        What :func:`replicate` returned.
    args
        More arguments for ``func``. Dask arrays, delayed values and futures among them are computed.
    meta
        A value with the shapes and dtypes of the result. Without it, ``func`` is tried once here, on two
        rows of zeros. A dtype or an empty array fixes only the type.

    Returns
    -------
    dask.array.Array or dask.delayed.Delayed
        A lazy array of one chunk. If ``func`` returns a tuple or a dict, a delayed one of the sums.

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
    example = meta if is_nested(meta) else _example(func, partitions, args, meta)
    if not is_nested(example):
        return _reduce(ReduceRequest(func, example.shape, example.dtype), example.ndim, partitions, args)
    record = RecordFormat.of(example, _sum_dtype)
    if not record.dtype.names:
        raise ValueError(f"func must return something to add, not {example!r}")
    total = _reduce(ReduceRequest(partial(record.call, func), (), record.dtype), 0, partitions, args)
    name = f"unpack-{tokenize(total, record)}"
    layer = {name: Task(name, record.unpack, TaskRef((total.name,)))}
    graph = graph_over(name, layer, [total])
    length = len(example) if isinstance(example, tuple) else None
    if isinstance(total, SteppedArray):
        return SteppedDelayed(name, graph, length, replace(total.shortcut, finish=record.unpack))
    return Delayed(name, graph, length=length)


def _reduce(request: ReduceRequest, ndim: int, partitions: Partitions, args: list[Any]) -> Array:
    data, block = partitions._data, (0,) * ndim
    shape = (math.nan,) * ndim if request.shape is None else request.shape
    identity = request.func, args, shape, request.dtype
    references, lazy_args = list(map(_reference, args)), list(filter(dask.is_dask_collection, args))
    if isinstance(data, Lease):
        layer = PlaceholderLayer(data, "map-reduce", identity, request.dtype)
        layer.add(block, request.shape or (), 0.0, request, *references)
        n, redundancy = partitions._workers, partitions._redundancy
        reason = f"{data.name} was replicated with a redundancy of {redundancy}"
        layer.describe(shape, reason, "replication", n - redundancy, n, kind="sum", extra_work=redundancy)
        total = layer.array([[size] for size in shape], lazy_args)
        if any(isinstance(reference, TaskRef) for reference in references):
            return total
        return SteppedArray.of(total, Shortcut(data, ReduceStep(total.name, request, args)))

    token = tokenize(data, identity)
    tasks: dict[Any, Any] = {}
    for i, keys in enumerate(zip(*(flatten(array.__dask_keys__()) for array in data))):
        key = (f"map-{token}", i)
        tasks[key] = Task(key, map_partitions, request, List(List(*map(TaskRef, keys))), *references)
    name = f"map-reduce-{token}"
    for key, terms, _ in sum_tree(list(tasks), (name, *block), (f"sum-{token}",), _FAN_IN):
        tasks[key] = Task(key, add_up, List(*map(TaskRef, terms)), request.dtype)
    graph = graph_over(name, tasks, [*data, *lazy_args])
    return Array(graph, name, tuple((size,) for size in shape), meta=np.empty(block, request.dtype))


def _prepare(arg: Any) -> Any:
    arg = arg.to_dask() if isinstance(arg, CodedArray) else arg
    if isinstance(arg, Array):
        return arg if arg.npartitions == 1 else arg.rechunk(-1, method="tasks")
    if dask.is_dask_collection(arg) and not isinstance(arg, Delayed):
        return dask.delayed(arg)
    return arg.copy() if isinstance(arg, np.ndarray) else arg  # optimizers go on to overwrite theirs


def _reference(arg: Any) -> Any:
    if isinstance(arg, Array):
        return TaskRef((arg.name, *(0,) * arg.ndim))
    return TaskRef(arg.key) if isinstance(arg, Delayed) else arg


@dataclass(frozen=True)
class ArrayExample:
    """What is known of a result that is one array."""

    shape: tuple[int, ...] | None
    ndim: int
    dtype: np.dtype


def _example(func: Callable[..., Any], partitions: Partitions, args: list[Any], meta: Any) -> Any:
    """An `ArrayExample`, or a tuple or dict like the result."""
    if meta is not None:
        meta = np.empty(0, meta) if isinstance(meta, type | str | np.dtype) else np.asarray(meta)
        if meta.size:
            return ArrayExample(meta.shape, meta.ndim, _sum_dtype(meta.dtype))
    try:
        trial = _try(func, partitions, args)
    except Exception as error:
        if meta is None:
            raise ValueError(
                f"map_reduce could not find the result's shape and dtype by trying func on {_TRIAL_ROWS} "
                f"rows of zeros: {error!r}. Pass meta=, an array like the result."
            ) from error
        return ArrayExample(None, meta.ndim, _sum_dtype(meta.dtype))
    if is_nested(trial):
        return trial if meta is None else map_leaves(lambda leaf: np.zeros_like(leaf, meta.dtype), trial)
    trial = np.asarray(trial)
    return ArrayExample(trial.shape, trial.ndim, _sum_dtype((trial if meta is None else meta).dtype))


def _try(func: Callable[..., Any], partitions: Partitions, args: list[Any]) -> Any:
    if any(isinstance(arg, Delayed | TaskRef) for arg in args):
        raise TypeError("the value of a delayed argument or a future is not known yet")
    rows = (np.zeros((_TRIAL_ROWS, *empty.shape[1:]), empty.dtype) for empty in partitions._empties)
    values = (np.zeros(arg.shape, arg.dtype) if isinstance(arg, Array) else _prepare(arg) for arg in args)
    with np.errstate(all="ignore"):
        return func(*rows, *values)


def _sum_dtype(dtype: np.dtype) -> np.dtype:
    if dtype.kind not in "biufcm":
        raise TypeError(f"func must return numbers that can be added, not values of dtype {dtype}")
    return np.dtype(np.intp) if dtype.kind == "b" else dtype
