"""On the client: once a matrix is promoted, `compute()` of a bare product with it is a step."""

from __future__ import annotations

import math
import pickle
from contextlib import suppress
from operator import methodcaller
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from dask.array.core import Array, concatenate3
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.local import get_sync
from distributed import Future

from dask_ccam import _tuning as tuning
from dask_ccam._compat.task_spec import DataNode
from dask_ccam._products.client.product import Operand, Product
from dask_ccam._promotion import policy
from dask_ccam._promotion.matrices import LOOK_UP
from dask_ccam._promotion.operands import ChunkedMatrix
from dask_ccam._resident.client.stepped import Shortcut
from dask_ccam._resident.spec import EncodingView, ProductRequest
from dask_ccam._resident.steps.kinds import ProductStep
from dask_ccam._resident.steps.links import links_of
from dask_ccam._resident.steps.source import StepSource

_RESHAPING = ("getitem-", "rechunk-merge-", "transpose-", "ccam-fold-")  # what a product does to an operand

# By the matrix's first chunk: its key may come back with other contents, but its future cannot.
_promoted: WeakKeyDictionary[Future, dict[ChunkedMatrix, tuple[StepSource, EncodingView]]]
_promoted = WeakKeyDictionary()


def shortcut_for(product: Product, graph: HighLevelGraph, result: Array) -> Shortcut | None:
    """None until the scheduler has said that the matrix is promoted. Nothing waits for it to answer."""
    if len(product.grid) != 2 or product.symmetric:
        return None
    shape = rows, columns = sum(product.chunks[0]), sum(product.chunks[1])
    flip = columns > rows
    matrix, thin = _matrix_of(product, flip), product.left if flip else product.right
    first = _contents(graph, (product.right if flip else product.left).name).get(matrix.keys[0][0])
    is_light = math.prod(thin.shape) * product.dtype.itemsize <= tuning.EMBEDDED_BYTES
    if not (
        isinstance(first, Future)
        and not first.cancelled()
        and policy.is_thin(*matrix.shape, min(shape), product.dtype.itemsize)
        and is_light
        and result.nbytes <= tuning.DECODE_BYTES
        and [size for size in result.shape if size != 1] == [size for size in shape if size != 1]
        and _is_literal(graph, thin.name)
    ):
        return None
    source, view = _promoted.get(first, {}).get(matrix, (None, None))
    if source is None or view not in source.routes:
        first.client.loop.add_callback(lambda: links_of(first.client).start(_look_up(first, matrix)))
    if source is None or view is None:
        return None
    turned = product.transposed_left if flip else product.transposed_right
    x = _value(graph, thin)
    request = ProductRequest(view, range(len(view.stripes)), product.dtype, flip)
    step = ProductStep(result.name, request, np.array(x.T if turned != flip else x, order="C"), shape)
    return Shortcut(source, step, methodcaller("reshape", result.shape))


def _matrix_of(product: Product, flip: bool) -> ChunkedMatrix:
    key, heights = product.right_key if flip else product.left_key, product.chunks[flip]
    keys = tuple(tuple(key((i, i), inner) for inner in product.inner) for i in range(len(heights)))
    transposed = not product.transposed_right if flip else product.transposed_left
    return ChunkedMatrix(keys, heights, sum(product.depths), transposed, product.dtype)


def _contents(graph: HighLevelGraph, name: str) -> dict:
    layer = graph.layers.get(name)
    return layer.mapping if type(layer) is MaterializedLayer and type(layer.mapping) is dict else {}


def _is_literal(graph: HighLevelGraph, name: str) -> bool:
    """Whether the array is one of NumPy's, at most cut up or turned."""
    if sources := graph.dependencies.get(name):
        return name.startswith(_RESHAPING) and all(_is_literal(graph, source) for source in sources)
    chunks = [each.value if isinstance(each, DataNode) else each for each in _contents(graph, name).values()]
    return bool(chunks) and all(type(chunk) is np.ndarray for chunk in chunks)


def _value(graph: HighLevelGraph, operand: Operand) -> np.ndarray:
    rows, columns = map(len, operand.chunks)
    keys: list[Any] = [[(operand.name, i, j) for j in range(columns)] for i in range(rows)]
    return concatenate3(get_sync(graph.cull_layers([operand.name]).cull(set(flatten(keys))), keys))


async def _look_up(first: Future, matrix: ChunkedMatrix) -> None:
    with suppress(Exception):  # the client, the scheduler or the plugin has gone, of which a graph will tell
        found = pickle.loads(await getattr(first.client.scheduler, LOOK_UP)(matrix=pickle.dumps(matrix)))
        known = _promoted.setdefault(first, {})
        if found is None:
            known.pop(matrix, None)
        elif matrix not in known or known[matrix][0].name != found[0]:
            known[matrix] = StepSource(first.client, found[0]), found[1]
