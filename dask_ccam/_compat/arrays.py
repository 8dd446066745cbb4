"""What Dask's arrays keep to themselves."""

from __future__ import annotations

from typing import Any

from dask.highlevelgraph import HighLevelGraph

PRIVATE_NAMES = (
    "dask.array.core:Array._meta",
    "dask.array.routines:_matmul",
    "dask.array.routines:_tensordot",
    "dask.array.routines:_chunk_sum",
    "dask.array.einsumfuncs:chunk_einsum",
)

# The functions that multiply chunk by chunk, by module and name, and the product that each belongs to.
PRODUCT_FUNCTIONS = {
    ("dask.array.routines", "_matmul"): "matmul",
    ("dask.array.routines", "_tensordot"): "tensordot",
    ("dask.array.einsumfuncs", "chunk_einsum"): "einsum",
}
# How the names start of the layers that then sum over the inner axis: the last, and those before it.
LAST_SUMS = ("sum-aggregate-", "_chunk_sum-aggregate-")
PARTIAL_SUMS = ("sum-partial-", "_chunk_sum-partial-")


def meta_of(array: Any) -> Any:
    """An empty chunk of the array's type."""
    return array._meta


def graph_over(name: str, tasks: Any, inputs: Any) -> HighLevelGraph:
    """A new layer on the graphs of `inputs`. By Dask's type hints, an array is no collection."""
    return HighLevelGraph.from_collections(name, tasks, dependencies=inputs)
