"""Rescue for a product that stays Dask's own.

Its last tasks are wrapped in marks, under the same keys, and the plugin looks after all that leads to
them or follows from them. No task is added, and the arithmetic is untouched.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from dask.base import clone_key
from dask.highlevelgraph import HighLevelGraph
from toolz import identity

from dask_ccam._compat.task_spec import convert_legacy_graph
from dask_ccam._products.client.lazy_layer import LazyLayer, Tasks
from dask_ccam._products.client.plan import Settings
from dask_ccam._products.client.product import Block, known_lengths
from dask_ccam._products.client.recognise import Found
from dask_ccam._protocol.marks import Mark, MarkedTask, Terms
from dask_ccam._protocol.summary import Summary, json_shape


class RescuedLayer(LazyLayer):
    """Stands in for the last layer of one of Dask's own products."""

    def __init__(self, graph: HighLevelGraph, found: Found, reason: str, settings: Settings) -> None:
        super().__init__(found.name, tuple(map(len, found.chunks)))
        layer = graph.layers[found.name]
        self.annotations = copy.copy(layer.annotations)
        self.collection_annotations = copy.copy(layer.collection_annotations)
        self.plain: Tasks = convert_legacy_graph(layer, _BlocksOf(graph.dependencies[found.name]))
        self.lengths = tuple(map(known_lengths, found.chunks))
        self.terms = Terms(found.name, found.dtype, rescue=True, arrival=settings.arrival)
        self.summary = Summary(found.name, json_shape(found.shape), str(found.dtype), reason, rescue=True)

    def ccam_summary(self) -> Summary:
        return replace(self.summary, name=self.name)

    def reading(self, names: Mapping[str, str]) -> RescuedLayer:
        def renamed(key: Any) -> Any:
            return (names.get(key[0], key[0]), *key[1:])

        layer = copy.copy(self)
        sources = {renamed(key)[0] for task in self.plain.values() for key in task.dependencies}
        layer.name = str(clone_key(self.name, tuple(sorted(sources))))
        layer.plain = {}
        for block in self.blocks():
            task, key = self.plain[self.key(block)], layer.key(block)
            layer.plain[key] = task.substitute({old: renamed(old) for old in task.dependencies}, key=key)
        return layer

    def tasks_for(self, blocks: Iterable[Block]) -> Tasks:
        tasks: Tasks = {}
        for block in blocks:
            plain = self.plain[key := self.key(block)]
            shape = tuple(axis[index] for axis, index in zip(self.lengths, block))
            flops = float(math.prod(shape) * len(plain.dependencies))
            tasks[key] = MarkedTask.of(key, Mark(self.terms, "result", block, shape, flops), identity, plain)
        return tasks


@dataclass(frozen=True)
class _BlocksOf:
    """The keys of some arrays, without listing them."""

    names: Collection[str]

    def __contains__(self, key: object) -> bool:
        return type(key) is tuple and bool(key) and key[0] in self.names
