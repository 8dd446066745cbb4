"""`dask_ccam.map_blocks`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import dask
from dask.array.core import Array
from dask.highlevelgraph import HighLevelGraph
from dask.utils import funcname, has_keyword
from numpy.typing import DTypeLike

from dask_ccam._api.operands import as_array, operand_of
from dask_ccam._api.options import as_integer, read_settings
from dask_ccam._api.planning import check_losses, install_if_on_cluster
from dask_ccam._compat.arrays import meta_of
from dask_ccam._compat.expression_arrays import expression_arrays_are_on, to_expression_array
from dask_ccam._effects.markers import MarkedFunction
from dask_ccam._polynomial.client import MapLayer
from dask_ccam._protocol.marks import Redundancy


def map_blocks(
    func: Callable[[Any], Any],
    x: Any,
    *,
    degree: int,
    redundancy: Redundancy | None = None,
    dtype: DTypeLike | None = None,
    chunks: Sequence[int | tuple[int, ...]] | None = None,
) -> Array:
    """``x.map_blocks(func)`` for a polynomial ``func``, which does not wait for its slowest tasks.

    Each group of up to eight blocks gets Lagrange coding or replication, whichever takes fewer tasks;
    :func:`explain` tells which. A block that cannot be decoded accurately, or whose function is not
    seen to be of this degree, is computed plainly.

    Parameters
    ----------
    func
        Takes one block and has no effects. Each element of its result is a polynomial in the block's.
    x
        A Dask array that is chunked along its first axis only.
    degree
        At least the polynomial's degree.
    redundancy
        How many tasks of each group are never waited for. ``"auto"`` adds no tasks, and leaves
        stragglers to rescue. ``None`` reads ``ccam.redundancy``.
    dtype
        Of the result. As in Dask, it is otherwise found by calling ``func`` on a tiny block.
    chunks
        Of the result, where ``func`` changes a block's shape, as in :func:`dask.array.map_blocks`. With
        fewer axes than ``x`` has, the last ones are dropped.

    Returns
    -------
    dask.array.Array
        An ordinary lazy array.

    Examples
    --------
    >>> import dask.array as da
    >>> x = da.ones((16, 2), chunks=(2, 2))
    >>> grams = map_blocks(lambda block: block.T @ block, x, degree=2, redundancy=2, chunks=(2, 2))
    >>> grams.reshape(8, 2, 2).sum(axis=0).compute()[0]
    array([16., 16.])
    """
    settings = read_settings(redundancy=redundancy)
    _check_function(func)
    bound = as_integer(degree)
    if bound is None or bound < 1:
        raise ValueError(f"degree must be an integer of at least 1, not {degree!r}")
    x = as_array(x, "x")
    result = _plain_map(func, x, dtype, chunks)
    if settings.enabled:
        layer = MapLayer(func, operand_of(x), result, bound, settings)
        layer.annotations = dask.get_annotations().copy() or None
        check_losses(settings, max(code.n for code in layer.codes()))
        install_if_on_cluster()
        graph = HighLevelGraph.from_collections(layer.name, layer, dependencies=[x])
        result = Array(graph, layer.name, result.chunks, meta=meta_of(result))
    return to_expression_array(result) if expression_arrays_are_on() else result


def _check_function(func: Any) -> None:
    if not callable(func) or dask.is_dask_collection(func):
        raise TypeError(f"func must be a function of one block, not {type(func).__name__}")
    if isinstance(func, MarkedFunction) and func.marker != "repeatable":
        raise ValueError(
            f"{funcname(func)} is marked with {func.marker}(), but map_blocks runs it several times at once"
        )
    for keyword in ("block_id", "block_info"):
        if has_keyword(func, keyword):
            raise TypeError(f"func must be the same polynomial for every block, so it cannot take {keyword}")


def _plain_map(func: Any, x: Array, dtype: DTypeLike | None, chunks: Sequence[Any] | None) -> Array:
    """Dask's own map, which settles the result's chunks and type."""
    if x.ndim == 0:
        raise ValueError("map_blocks takes an array with at least one axis, not a scalar")
    if any(count > 1 for count in x.numblocks[1:]):
        whole = dict.fromkeys(range(1, x.ndim), -1)
        raise ValueError(
            f"x must be chunked along its first axis only, but it has {x.numblocks} blocks. "
            f"Use x.rechunk({whole})."
        )
    if chunks is not None and not (isinstance(chunks, tuple | list) and chunks):
        raise TypeError(f"chunks must be a tuple with an entry for each axis of the result, not {chunks!r}")
    dropped = list(range(x.ndim if chunks is None else len(chunks), x.ndim))
    plain = x.map_blocks(func, dtype=dtype, chunks=chunks, drop_axis=dropped)
    if plain.npartitions != x.npartitions or max(plain.numblocks) != x.npartitions:
        raise ValueError(f"chunks={chunks} describes {plain.numblocks} blocks, but x has {x.npartitions}")
    return plain
