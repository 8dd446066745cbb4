"""Find Dask's own products in a graph. This is the only module that knows how Dask lays them out.

`matmul`, `tensordot` and `einsum` each build one blockwise layer that multiplies chunk by chunk and
keeps the summed axes at length 1. A tree reduction then removes those axes, or a squeeze does where
`matmul` has a single inner chunk. Users never hold the steps in between, so the whole chain can go.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, Layer

from dask_ccam._compat.arrays import LAST_SUMS, PARTIAL_SUMS, PRODUCT_FUNCTIONS
from dask_ccam._products.client.contraction import Contraction, Factor, Labels
from dask_ccam._products.client.product import Chunks, Operand, chunk_kind

_EINSUM_OPTIONS = {"subscripts", "kernel_dtype", "ncontract_inds", "optimize", "casting", "order"}

# The name of a layer that ends a product starts with one of these.
ENDINGS = (*LAST_SUMS, "getitem-", "tensordot-")


class UnknownLayout(Exception):
    """Dask has built a product in a way that this module does not expect."""


class _Refused(Exception):
    """The product has no equivalent contraction, for the reason given."""


@dataclass(frozen=True)
class Found:
    """One of Dask's own products in a graph."""

    name: str  # of the result
    family: str
    chunks: Chunks
    dtype: np.dtype
    annotations: Mapping[str, Any] | None
    contraction: Contraction | None  # None where no replacement is provably equivalent
    reason: str  # why not, or ""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(sum, self.chunks))


def find_product(
    graph: HighLevelGraph, name: str, result: tuple[Chunks, np.dtype] | None = None
) -> Found | None:
    """The product that the layer `name` ends. `result` describes it, if Dask has yet to note that there."""
    start = _start_of_chain(graph, name)
    if start is None:
        return None
    layer = graph.layers[start]
    assert isinstance(layer, Blockwise)
    family = _family(layer)
    summed = _summed_labels(layer, family)
    if not summed or len(layer.indices) < 2 or (layer.concatenate is True) != (start == name):
        return None
    if result is None:
        notes = graph.layers[name].collection_annotations or {}
        if "chunks" not in notes:
            return None
        result = notes["chunks"], notes["dtype"]
    chunks, dtype = result
    try:
        contraction, reason = _contraction(graph, layer, family, summed, chunks, dtype), ""
    except _Refused as refused:
        contraction, reason = None, str(refused)
    if contraction is not None and contraction.chunks != chunks:
        contraction, reason = None, "its chunks do not follow from those of its operands"
    return Found(name, family, chunks, dtype, layer.annotations, contraction, reason)


def _start_of_chain(graph: HighLevelGraph, name: str) -> str | None:
    def below(layer_name: str) -> str:
        dependencies = graph.dependencies.get(layer_name, ())
        return str(next(iter(dependencies))) if len(dependencies) == 1 else ""

    families: tuple[str, ...]
    if name.startswith("getitem-"):
        start, families = below(name), ("matmul",)
    elif name.startswith("tensordot-"):  # of SciPy's sparse chunks, which Dask concatenates instead
        start, families = name, ("tensordot",)
    elif name.startswith(LAST_SUMS):
        step = below(name)
        while step.startswith(PARTIAL_SUMS):
            step = below(step)
        start, families = below(step), ("matmul", "tensordot", "einsum")
    else:
        return None
    return start if _family(graph.layers.get(start)) in families else None


def _family(layer: Layer | None) -> str:
    if type(layer) is not Blockwise:
        return ""
    func = layer.task.func
    return PRODUCT_FUNCTIONS.get((getattr(func, "__module__", ""), getattr(func, "__name__", "")), "")


def _summed_labels(layer: Blockwise, family: str) -> Labels:
    if family == "matmul":
        return (layer.output_indices[-2],)
    if family == "einsum":
        return layer.output_indices[len(layer.output_indices) - layer.task.kwargs["ncontract_inds"] :]
    (_, left), (_, right) = layer.indices
    return tuple(label for label in left or () if label in (right or ()))


def _contraction(
    graph: HighLevelGraph,
    layer: Blockwise,
    family: str,
    summed: Labels,
    chunks: Chunks,
    result_dtype: np.dtype,
) -> Contraction:
    if len(layer.indices) != 2:
        raise _Refused("it is an einsum of more than two operands")
    left, right = (_factor(graph, layer, name, labels) for name, labels in layer.indices)
    notes = layer.collection_annotations or {}
    if "dtype" not in notes:
        raise _Refused("the graph does not record its dtype")
    dtype = notes["dtype"]
    _check_dtypes(left.operand, right.operand, dtype)
    if family == "einsum" and (options := set(layer.task.kwargs) - _EINSUM_OPTIONS):
        raise _Refused(f"it passes {min(options)!r} to einsum")
    if any(label not in factor.labels for label in summed for factor in (left, right)):
        raise _Refused("it sums over an axis that only one operand has")
    output = tuple(label for label in layer.output_indices if label not in summed)
    known: dict[Hashable, tuple[int, ...]] = dict(zip(output, chunks, strict=True))
    left, right = _completed(left, right, known), _completed(right, left, known)
    if left.operand.has_unknown_chunks or right.operand.has_unknown_chunks:
        raise _Refused("its chunk sizes are unknown")
    if any(left.chunks_of(label) != right.chunks_of(label) for label in summed):
        raise _Refused("its summed axes differ in length")
    if dtype != result_dtype:
        raise UnknownLayout(f"a product in {dtype} is summed in {result_dtype}")
    stack = tuple(label for label in output if label in left.labels and label in right.labels)
    for label in stack:
        sides = left.chunks_of(label), right.chunks_of(label)
        if sides[0] != sides[1] and (1,) not in sides:
            raise _Refused("its stacks do not broadcast")
    return Contraction(left, right, output, stack, dtype)


def _factor(graph: HighLevelGraph, layer: Blockwise, name: Any, labels: Any) -> Factor:
    # Every array notes its chunks, dtype and chunk type on its own layer.
    source = graph.layers.get(name) if isinstance(name, str) else None
    notes = {} if source is None else source.collection_annotations or {}
    if labels is None or not {"chunks", "dtype", "chunk_type"} <= notes.keys():
        raise _Refused("the graph does not describe one of its operands")
    operand = Operand(name, notes["chunks"], notes["dtype"], chunk_kind(notes["chunk_type"]))
    if operand.kind == "sparse":
        raise _Refused("it has sparse chunks, which only dask_ccam.matmul takes")
    if operand.kind not in ("numpy", "cupy"):
        raise _Refused(f"it has {operand.kind} chunks")
    if isinstance(source, Blockwise) and getattr(source.task.func, "__name__", "") == "getitem_variadic":
        # A boolean index, whose notes still show the chunks from before it.
        unknown: Any = tuple((math.nan,) * len(axis) for axis in notes["chunks"])
        operand = replace(operand, chunks=unknown)
    if tuple(map(len, operand.chunks)) != tuple(layer.numblocks[name]):
        raise _Refused("the graph does not describe one of its operands")
    if len(set(labels)) != len(labels):
        raise _Refused("it takes a diagonal of an operand")
    return Factor(operand, tuple(labels))


def _completed(factor: Factor, other: Factor, result: Mapping[Hashable, tuple[int, ...]]) -> Factor:
    """Notes are taken when an array is built, and miss later changes such as `compute_chunk_sizes`.

    The result has the present chunks of an operand's own axes, and the other operand may have the rest.
    """

    def present(label: Hashable, noted: tuple[int, ...]) -> tuple[int, ...]:
        if label not in other.labels:
            return result[label]
        borrowed = other.chunks_of(label)
        # einsum would broadcast a summed axis of length 1.
        must_match = label not in result and borrowed != (1,)
        return borrowed if must_match and math.isnan(sum(noted)) and len(borrowed) == len(noted) else noted

    chunks = tuple(map(present, factor.labels, factor.operand.chunks))
    return Factor(replace(factor.operand, chunks=chunks), factor.labels)


def _check_dtypes(left: Operand, right: Operand, dtype: np.dtype) -> None:
    for each in (left.dtype, right.dtype, dtype):
        if each.kind not in "biufc":
            raise _Refused(f"it has {each} chunks")
    if dtype.kind in "biu" and dtype.itemsize < 8:
        raise _Refused(f"plain Dask's {dtype} answer depends on the chunking; dask_ccam.matmul gives NumPy's")
    if not (np.can_cast(left.dtype, dtype) and np.can_cast(right.dtype, dtype)):
        raise _Refused(f"it narrows its operands to {dtype}")
