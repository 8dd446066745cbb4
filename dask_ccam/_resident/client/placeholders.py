"""Lazy arrays over resident data.

Repair replaces the resident keys, so no graph may name them. Each chunk is a placeholder instead: a task
that says what is wanted, and whose value the scheduler plugin delivers.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from dask.array.core import Array
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

from dask_ccam._config import read_flag
from dask_ccam._protocol.marks import Mark, MarkedTask, Terms
from dask_ccam._protocol.summary import Summary, json_shape
from dask_ccam._resident.client.lease import Lease
from dask_ccam._resident.spec import PLACEHOLDER
from dask_ccam._resident.worker import placeholder


class PlaceholderLayer(MaterializedLayer):
    """The placeholders of one operation on resident data."""

    def __init__(self, lease: Lease, prefix: str, identity: object, dtype: np.dtype) -> None:
        """`identity` is all that tells this operation from others of its kind on the same data."""
        self.mapping: dict[Any, MarkedTask]
        super().__init__({})
        rescue = read_flag("enabled") and read_flag("rescue")
        token = tokenize(lease, identity, rescue)
        self.name = f"{prefix}-{token}"
        self._lease = lease
        self._terms = Terms(token, dtype, rescue)
        self._summary: Summary | None = None

    def add(
        self, block: tuple[int, ...], shape: tuple[int, ...], flops: float, request: object, *args: Any
    ) -> None:
        key: tuple[str | int, ...] = (self.name, *block)
        mark = Mark(self._terms, PLACEHOLDER, block, shape, flops, final=True)
        self.mapping[key] = MarkedTask.of(key, mark, placeholder, self._lease, request, *args)

    def describe(self, shape: Iterable[float], reason: str, code: str, k: int, n: int, **facts: Any) -> None:
        """Have `explain` list the operation, which any k of n workers answer."""
        summary = Summary(self.name, json_shape(shape), str(self._terms.dtype), reason, code=code, k=k, n=n)
        self._summary = replace(
            summary,
            rewritten=True,
            coded=n > k,
            rescue=self._terms.rescue,
            redundancy=n - k,
            losses_tolerated=n - k,
            extra_work=(n - k) / k,
        )
        self._summary = replace(self._summary, **facts)

    def ccam_summary(self) -> Summary | None:
        return self._summary

    def array(
        self, chunks: Sequence[Sequence[float]], dependencies: Iterable[Any] = (), meta: Any = None
    ) -> Array:
        graph = HighLevelGraph.from_collections(self.name, self, dependencies=tuple(dependencies))
        if meta is None:
            meta = np.empty((0,) * len(chunks), self._terms.dtype)
        return Array(graph, self.name, tuple(map(tuple, chunks)), meta=meta)
