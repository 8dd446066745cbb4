"""Put a contraction's layers into a high-level graph."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from dask.blockwise import Blockwise
from dask.highlevelgraph import HighLevelGraph, Layer

from dask_ccam._graph.contraction import Contraction, Factor
from dask_ccam._graph.layer import ProductLayer
from dask_ccam._graph.lazy_layer import LazyLayer
from dask_ccam._graph.plan import Plan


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

    def discard_unused(self, names: Iterable[str]) -> None:
        """Remove those of these layers that nothing reads, and what only they read."""
        for name in names:
            if name in self.layers and not any(name in used for used in self.dependencies.values()):
                del self.layers[name]
                self.discard_unused(self.dependencies.pop(name))

    def finish(self) -> HighLevelGraph:
        return HighLevelGraph(self.layers, self.dependencies)


def read_through_transposes(contraction: Contraction, layers: Mapping[str, Layer]) -> Contraction:
    """The same contraction, on the arrays that its operands are transposes of."""
    left, right = (_untransposed(factor, layers) for factor in (contraction.left, contraction.right))
    return replace(contraction, left=left, right=right)


def _untransposed(factor: Factor, layers: Mapping[str, Layer]) -> Factor:
    layer = layers.get(factor.operand.name)
    if type(layer) is not Blockwise or layer.task.func is not np.transpose or layer.annotations:
        return factor
    if len(layer.indices) != 1 or layer.io_deps or layer.output != factor.operand.name:
        return factor
    source, indices = layer.indices[0]
    if not isinstance(source, str) or source not in layers or indices is None:
        return factor
    axes = layer.task.kwargs.get("axes")
    if set(indices) != set(layer.output_indices) or not isinstance(axes, tuple):
        return factor
    if axes != tuple(map(indices.index, layer.output_indices)):
        return factor  # the chunks are permuted in another way than the grid
    order = [layer.output_indices.index(index) for index in indices]
    operand = replace(
        factor.operand, name=source, chunks=tuple(factor.operand.chunks[axis] for axis in order)
    )
    return _untransposed(Factor(operand, tuple(factor.labels[axis] for axis in order)), layers)


def add_contraction(
    draft: GraphDraft,
    contraction: Contraction,
    plan: Plan,
    annotations: Mapping[str, Any] | None,
    on_use: Callable[[], None] | None = None,
) -> str:
    """Returns the result's name."""

    def add(layer: LazyLayer, *sources: str) -> str:
        layer.annotations = copy.copy(annotations)
        draft.add(layer.name, layer, sources)
        return layer.name

    for fold in contraction.folds:
        if fold is not None:
            add(fold, fold.source.name)
    name = add(ProductLayer(plan, on_use), plan.product.left.name, plan.product.right.name)
    unfold = contraction.unfold(name)
    return name if unfold is None else add(unfold, name)
