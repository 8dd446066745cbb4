"""Put a contraction's layers into a high-level graph."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from dask.highlevelgraph import HighLevelGraph, Layer

from dask_ccam._products.client.contraction import Contraction
from dask_ccam._products.client.layer import ProductLayer
from dask_ccam._products.client.lazy_layer import LazyLayer
from dask_ccam._products.client.plan import Plan


class GraphDraft:
    """An editable copy of some graphs' layers. The layers themselves are shared, and never changed."""

    def __init__(self, *graphs: HighLevelGraph) -> None:
        self.layers: dict[str, Layer] = {}
        self.dependencies: dict[str, set[str]] = {}
        for graph in graphs:
            self.layers.update(graph.layers)
            self.dependencies.update(graph.dependencies)

    def add(self, name: str, layer: Layer, dependencies: Iterable[str]) -> None:
        self.layers[name] = layer
        self.dependencies[name] = set(dependencies)

    def discard_unused(self, names: Iterable[str], keep: str | None = None) -> None:
        """Remove those of these layers that nothing reads, and what only they read."""
        readers = Counter(name for used in self.dependencies.values() for name in used)
        pending = list(names)
        while pending:
            name = pending.pop()
            if name in self.layers and name != keep and not readers[name]:
                del self.layers[name]
                used = self.dependencies.pop(name)
                readers.subtract(used)
                pending.extend(used)

    def finish(self) -> HighLevelGraph:
        return HighLevelGraph(self.layers, self.dependencies)


def add_contraction(
    draft: GraphDraft,
    contraction: Contraction,
    planned: Plan,
    annotations: Mapping[str, Any] | None,
) -> str:
    """Returns the result's name."""

    def add(layer: LazyLayer, *sources: str) -> str:
        layer.annotations = copy.copy(annotations)
        draft.add(layer.name, layer, sources)
        return layer.name

    for fold in contraction.folds:
        if fold is not None:
            add(fold, fold.source.name)
    name = add(ProductLayer(planned), planned.product.left.name, planned.product.right.name)
    unfold = contraction.unfold(name)
    return name if unfold is None else add(unfold, name)
