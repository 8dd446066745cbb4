"""The graph of a coded rechunk: one task for each new chunk, whose value the plugin delivers."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise, product
from typing import Any

import numpy as np
from dask.array.core import Array, normalize_chunks
from dask.array.utils import validate_axis
from dask.base import tokenize
from dask.core import flatten
from distributed import futures_of

from dask_ccam._compat.arrays import graph_over, meta_of
from dask_ccam._compat.task_spec import Task, TaskRef
from dask_ccam._protocol.marks import MarkedTask, Terms
from dask_ccam._rechunk.spec import Mosaic, RechunkMark, Stretch
from dask_ccam._rechunk.worker import join_chunks
from dask_ccam._resident.client.persisting import has_parity

MAX_PIECES = 2**18  # each is an edge of the graph on the scheduler

Chunks = tuple[tuple[int, ...], ...]


def why_not_codable(x: Array) -> str:
    """Empty if pieces of `x` can be decoded from its parity."""
    coded = {future.key for future in futures_of(x) if has_parity(future.client, future.key)}
    if not coded.issuperset(flatten(x.__dask_keys__())):
        return "it is not an array that dask_ccam.persist returned, with a redundancy of at least 1"
    if type(meta_of(x)) is not np.ndarray or x.dtype.hasobject:
        return "its chunks are not plain NumPy arrays of fixed-size elements"
    if math.isnan(x.size):
        return "the sizes of its chunks are unknown"
    return ""


def new_chunks(x: Array, chunks: Any) -> Chunks:
    """`x.rechunk(chunks).chunks`, without building that graph."""
    if isinstance(chunks, dict):
        by_axis = {validate_axis(axis, x.ndim): sizes for axis, sizes in chunks.items()}
        chunks = [by_axis.get(axis) for axis in range(x.ndim)]
    if isinstance(chunks, tuple | list):
        chunks = tuple(old if new is None else new for new, old in zip(chunks, x.chunks))
    chunks = normalize_chunks(chunks, x.shape, dtype=x.dtype, previous_chunks=x.chunks)
    if tuple(map(sum, chunks)) != x.shape or any(min(sizes) < 0 for sizes in chunks):
        raise ValueError(f"the chunks {chunks} do not fit the shape {x.shape}")
    return chunks


def _overlaps(old: Sequence[int], new: Sequence[int]) -> list[dict[int, Stretch]]:
    """Along one axis: for each new chunk, what it takes of each old one."""
    edges = [0, *accumulate(old)]
    return [
        {
            i: Stretch(old[i], max(0, start - edges[i]), min(old[i], stop - edges[i]))
            for i in range(bisect_right(edges, start) - 1, bisect_left(edges, stop))
            if old[i] and start < stop
        }
        for start, stop in pairwise([0, *accumulate(new)])
    ]


def count_pieces(old: Chunks, new: Chunks) -> int:
    return math.prod(sum(map(len, _overlaps(*axis))) for axis in zip(old, new))


def coded_rechunk(x: Array, chunks: Chunks, rescue: bool) -> Array:
    terms = Terms(tokenize(x.name, chunks, rescue), x.dtype, rescue)
    name = f"ccam-rechunk-{terms.token}"
    refs = {index: TaskRef((x.name, *index)) for index in np.ndindex(x.numblocks)}
    axes = [
        [(list(spans), tuple(spans.values())) for spans in _overlaps(*axis)] for axis in zip(x.chunks, chunks)
    ]
    tasks: dict[Any, Task] = {}
    for block, shape, sides in zip(np.ndindex(*map(len, chunks)), product(*chunks), product(*axes)):
        key = (name, *block)
        if 0 in shape:
            tasks[key] = Task(key, np.empty, shape, x.dtype)
            continue
        indices, spans = zip(*sides)
        sources = (refs[index] for index in product(*indices))
        mark = RechunkMark(terms, "rechunk", block, shape, final=True)
        tasks[key] = MarkedTask.of(key, mark, join_chunks, Mosaic(spans), *sources)
    return Array(graph_over(name, tasks, [x]), name, chunks, meta=meta_of(x))
