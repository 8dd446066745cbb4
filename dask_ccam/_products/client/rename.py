"""Give new keys to the layers downstream of a rewritten product.

A key stands for one task with one set of dependencies. If the old keys stayed, a scheduler that already
knows the plain computation would keep it, or mix the two.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Hashable
from typing import Any

from dask.base import clone_key
from dask.blockwise import Blockwise
from dask.highlevelgraph import Layer, MaterializedLayer
from dask.typing import Key

from dask_ccam._compat.task_spec import GraphNode, TaskRef, convert_legacy_graph
from dask_ccam._products.client.lazy_layer import LazyLayer
from dask_ccam._protocol.marks import MarkedTask


def has_fixed_keys(layer: Layer) -> bool:
    """Whether the layer is a P2P rechunk or shuffle, whose keys the scheduler derives from an id inside."""
    return not isinstance(layer, Blockwise | LazyLayer) and any(
        isinstance(task, GraphNode) and task.block_fusion and not isinstance(task, MarkedTask)
        for task in layer.values()
    )


class Renaming:
    """The keys that have changed so far. Layers must come in dependency order."""

    def __init__(self, all_keys: Callable[[], Collection[Key]]) -> None:
        self._all_keys = all_keys
        self._keys: dict[Any, Any] = {}
        self.names: dict[str, str] = {}  # of layers, and the first elements of keys

    def record(self, old: str, new: str, layer: Layer) -> None:
        """Note that the blocks of `layer`, named `old`, are now named `new`."""
        self.names[old] = new
        keys: Any = layer.get_output_keys()
        self._keys.update((key, (new, *key[1:])) for key in keys)

    def apply(self, name: str, layer: Layer, seed: Hashable) -> tuple[str, Layer]:
        """A copy of the layer under new keys, which reads the renamed ones; and its name."""
        renamed: Layer
        if isinstance(layer, LazyLayer):
            renamed = layer.reading(self.names)
            self.record(layer.name, renamed.name, layer)
        elif type(layer) is Blockwise and not any(dep.produces_keys for dep in layer.io_deps.values()):
            renamed = self._blockwise(layer, seed)
        else:
            renamed = self._materialized(layer, seed)
        renamed.annotations = copy.copy(layer.annotations)
        renamed.collection_annotations = copy.copy(layer.collection_annotations)
        return self._name(name, seed), renamed

    def _name(self, name: Any, seed: Hashable) -> Any:
        if name not in self.names:
            self.names[name] = str(clone_key(str(name), seed))
        return self.names[name]

    def _blockwise(self, layer: Blockwise, seed: Hashable) -> Blockwise:
        def argument(arg: Any, indices: Any) -> Any:
            if isinstance(arg, TaskRef | GraphNode):
                return arg.substitute(self._keys)
            return arg if indices is None else self.names.get(arg, arg)

        output = self._name(layer.output, seed)
        renamed = Blockwise(
            output,
            layer.output_indices,
            layer.task.substitute(self._keys, key=output),
            [(argument(arg, indices), indices) for arg, indices in layer.indices],
            {self.names.get(arg, arg): blocks for arg, blocks in layer.numblocks.items()},
            concatenate=layer.concatenate,
            new_axes=layer.new_axes,
            output_blocks=layer.output_blocks,
            io_deps=layer.io_deps,
        )
        self.record(layer.output, output, layer)
        return renamed

    def _materialized(self, layer: Layer, seed: Hashable) -> MaterializedLayer:
        tasks = convert_legacy_graph(dict(layer), self._all_keys())
        for key in tasks:
            if isinstance(key, tuple):
                self._keys[key] = (self._name(key[0], seed), *key[1:])
            else:
                self._keys[key] = self._name(key, seed)
        return MaterializedLayer(
            {self._keys[key]: task.substitute(self._keys, key=self._keys[key]) for key, task in tasks.items()}
        )
