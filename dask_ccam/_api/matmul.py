"""`dask_ccam.matmul`."""

from __future__ import annotations

import math
from typing import Any

import dask
import numpy as np
from dask.array.core import Array
from dask.array.utils import meta_from_array
from numpy.typing import DTypeLike

from dask_ccam._api.operands import as_array, operand_of
from dask_ccam._api.options import read_settings
from dask_ccam._api.planning import check_promises, install_if_on_cluster, require_room_on_workers
from dask_ccam._compat.arrays import meta_of
from dask_ccam._compat.expression_arrays import (
    expression_arrays_are_on,
    to_expression_array,
)
from dask_ccam._products.client.assemble import GraphDraft, add_contraction
from dask_ccam._products.client.contraction import Contraction, Factor
from dask_ccam._products.client.plan import plan
from dask_ccam._products.client.transposes import read_through_transposes
from dask_ccam._protocol.marks import Redundancy


def matmul(
    a: Any,
    b: Any,
    *,
    code: str | None = None,
    redundancy: Redundancy | None = None,
    dtype: DTypeLike | None = None,
) -> Array:
    """The matrix product of two arrays, which does not wait for a slow or frozen worker.

    Shape, dtype and values follow :func:`numpy.matmul`; the chunks are those of :func:`dask.array.matmul`.
    Masked arrays follow :func:`numpy.ma.dot`.

    Parameters
    ----------
    a, b
        Dask arrays, anything that converts to one, or a :class:`CodedArray`.
    code
        The erasure code. ``None`` reads ``ccam.code``.
    redundancy
        How many lost blocks each group of output blocks always survives. With ``"auto"`` the scheduler
        adds parities where they pay. ``None`` reads ``ccam.redundancy``.
    dtype
        The type of the computation and of the result.

    Returns
    -------
    dask.array.Array
        An ordinary lazy array.

    Examples
    --------
    >>> import dask.array as da
    >>> x = da.ones((4, 4), chunks=2)
    >>> matmul(x, x, redundancy=1).compute()[0]
    array([4., 4., 4., 4.])
    """
    for operand in (a, b):
        if hasattr(type(operand), "_ccam_matmul"):
            if code is not None or redundancy is not None:
                raise ValueError("A resident operand keeps the code and redundancy that it was encoded with")
            return operand._ccam_matmul(a, b, dtype=dtype)

    settings = read_settings(code, redundancy)
    a, b = as_array(a, "a"), as_array(b, "b")
    _check_shapes(a, b)
    draft = GraphDraft(a.dask, b.dask)
    contraction = read_through_transposes(_contraction(a, b, _result_dtype(a, b, dtype)), draft.layers)
    planned = plan(contraction.product, settings)
    check_promises(planned)
    require_room_on_workers(planned.product)
    if settings.enabled:
        install_if_on_cluster()
    name = add_contraction(draft, contraction, planned, dask.get_annotations() or None)
    draft.discard_unused([a.name, b.name])
    result = Array(draft.finish(), name, contraction.chunks, meta=_meta(a, b, contraction))
    return to_expression_array(result) if expression_arrays_are_on() else result


def _check_shapes(a: Array, b: Array) -> None:
    if a.ndim == 0 or b.ndim == 0:
        raise ValueError(f"matmul does not take scalars, and the shapes are {a.shape} and {b.shape}")
    inner = a.chunks[-1], b.chunks[-2 if b.ndim > 1 else 0]
    if _lengths_differ(*inner):
        raise ValueError(
            f"matmul: the shapes {a.shape} and {b.shape} do not match: "
            f"the inner dimensions are {sum(inner[0])} and {sum(inner[1])}"
        )
    for left, right in zip(a.chunks[-3::-1], b.chunks[-3::-1]):
        if sum(left) != 1 and sum(right) != 1 and _lengths_differ(left, right):
            raise ValueError(f"matmul: the stacks of the shapes {a.shape} and {b.shape} do not broadcast")


def _lengths_differ(left: tuple[int, ...], right: tuple[int, ...]) -> bool:
    if not math.isnan(sum(left) + sum(right)):
        return sum(left) != sum(right)
    if len(left) != len(right) or any(x != y and not math.isnan(x + y) for x, y in zip(left, right)):
        raise ValueError(
            f"matmul cannot align the chunks {left} and {right}, whose sizes are unknown. "
            "Call compute_chunk_sizes() first."
        )
    return False


def _result_dtype(a: Array, b: Array, dtype: DTypeLike | None) -> np.dtype:
    """NumPy's own rule, and its own error for types that it would not multiply or cast."""
    return np.matmul(np.empty((0, 0), a.dtype), np.empty((0, 0), b.dtype), dtype=dtype).dtype


def _contraction(a: Array, b: Array, dtype: np.dtype) -> Contraction:
    # Stack axes are labelled by their place from the right, which is how they broadcast.
    stack = tuple(range(-max(a.ndim, b.ndim), -2))
    left = (*range(-a.ndim, -2), "row", "inner") if a.ndim > 1 else ("inner",)
    right = (*range(-b.ndim, -2), "inner", "column") if b.ndim > 1 else ("inner",)
    output = (*stack, *(label for label in ("row", "column") if label in left + right))
    return Contraction(Factor(operand_of(a), left), Factor(operand_of(b), right), output, stack, dtype)


def _meta(a: Array, b: Array, contraction: Contraction) -> Any:
    """Sparse times dense is dense; otherwise the chunk type that is not NumPy's wins."""
    rank = {"sparse": 0, "numpy": 1}
    like = max(a, b, key=lambda x: rank.get(operand_of(x).kind, 2))
    return meta_from_array(meta_of(like), ndim=len(contraction.output), dtype=contraction.dtype)
