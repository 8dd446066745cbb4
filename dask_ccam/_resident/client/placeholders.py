"""Lazy arrays over resident data.

Repair replaces the resident keys, so no graph may name them. Each chunk is a gate instead: a task that
says what is wanted, and whose value the scheduler plugin delivers.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from dask.array.core import Array
from dask.highlevelgraph import HighLevelGraph
from dask.typing import Key

from dask_ccam._protocol.marks import Mark, MarkedTask, Terms
from dask_ccam._resident.client.lease import Lease
from dask_ccam._resident.worker import gate


class Gates:
    def __init__(self, lease: Lease, prefix: str, token: str, dtype: np.dtype) -> None:
        self._lease = lease
        self._name = f"{prefix}-{token}"
        self._terms = Terms(token, dtype, rescue=True)
        self._tasks: dict[Key, MarkedTask] = {}

    def add(
        self, block: tuple[int, ...], shape: tuple[int, ...], flops: float, request: object, *args: Any
    ) -> None:
        key: tuple[str | int, ...] = (self._name, *block)
        mark = Mark(self._terms, "gate", block, shape, flops, final=True)
        self._tasks[key] = MarkedTask.of(key, mark, gate, self._lease, request, *args)

    def array(self, chunks: Sequence[Sequence[float]], dependencies: Iterable[Any] = ()) -> Array:
        graph = HighLevelGraph.from_collections(self._name, self._tasks, dependencies=tuple(dependencies))
        meta = np.empty((0,) * len(chunks), self._terms.dtype)
        return Array(graph, self._name, tuple(map(tuple, chunks)), meta=meta)
