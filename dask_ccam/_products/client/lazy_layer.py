"""A graph layer that builds the tasks of a block only when that block is wanted."""

from __future__ import annotations

import copy
import itertools
from abc import abstractmethod
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any

from dask.base import clone_key
from dask.graph_manipulation import chunks as chunk_binding
from dask.highlevelgraph import Layer, MaterializedLayer
from dask.typing import Key

from dask_ccam._compat.task_spec import GraphNode, Task, TaskRef
from dask_ccam._products.client.product import Block

Tasks = dict[Key, GraphNode]


def needed(tasks: Tasks, keys: Iterable[Key]) -> Tasks:
    """The part of `tasks` that leads to `keys`."""
    found: Tasks = {}
    pending = list(keys)
    while pending:
        key = pending.pop()
        if key in tasks and key not in found:
            found[key] = tasks[key]
            pending.extend(found[key].dependencies)
    return found


class LazyLayer(Layer):
    """The blocks `(name, *index)` of an array, and whatever tasks lead to them."""

    has_legacy_tasks = False

    def __init__(self, name: str, grid: tuple[int, ...]) -> None:
        super().__init__()
        self.name = name
        self.grid = grid
        self._tasks: Tasks | None = None

    @abstractmethod
    def tasks_for(self, blocks: Iterable[Block]) -> Tasks:
        """The tasks that these blocks need."""

    @abstractmethod
    def reading(self, names: Mapping[str, str]) -> LazyLayer:
        """The same layer over inputs that have been renamed, and so under a new name itself."""

    def all_tasks(self) -> Tasks:
        return self.tasks_for(self.blocks())

    def key(self, block: Block) -> Any:
        return (self.name, *block)

    def blocks(self) -> Iterator[Block]:
        return itertools.product(*map(range, self.grid))

    @property
    def tasks(self) -> Tasks:
        if self._tasks is None:
            self._tasks = self.all_tasks()
        return self._tasks

    def __getitem__(self, key: Key) -> GraphNode:
        return self.tasks[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self.tasks)

    def __len__(self) -> int:
        return len(self.tasks)

    def __repr__(self) -> str:
        return f"{type(self).__name__}<{self.name}>"

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_tasks": None}

    def is_materialized(self) -> bool:
        return self._tasks is not None

    def get_output_keys(self) -> set[Key]:
        return set(map(self.key, self.blocks()))

    def cull(self, keys: set[Key], all_hlg_keys: Collection[Key]) -> tuple[Layer, Mapping[Key, set[Key]]]:
        wanted: list[Any] = [key for key in keys if type(key) is tuple and key and key[0] == self.name]
        tasks = self.tasks_for(sorted(key[1:] for key in wanted))
        if inside := self.inner_keys_among(keys):
            tasks.update(needed(self.tasks, inside))
        return self._layer_of(tasks), {key: set(tasks[key].dependencies) for key in reversed(tasks)}

    def inner_keys_among(self, keys: set[Key]) -> list[Key]:
        """Those of `keys` that are this layer's without being blocks."""
        return []

    def clone(self, keys: set, seed: Hashable, bind_to: Key | None = None) -> tuple[Layer, bool]:
        # Dask's default leaves the references inside task objects as they were.
        tasks = self.tasks_for(self.blocks())
        clones: Tasks = {}
        bound = False
        for key, task in tasks.items():
            renamed: Any = {
                old: clone_key(old, seed) for old in task.dependencies if old in tasks or old in keys
            }
            new_key = clone_key(key, seed)
            clones[new_key] = task.substitute(renamed, key=new_key)
            if bind_to is not None and not renamed:
                clones[new_key] = Task(new_key, chunk_binding.bind, clones[new_key], TaskRef(bind_to))
                bound = True
        return self._layer_of(clones), bound

    def _layer_of(self, tasks: Tasks) -> Layer:
        layer = MaterializedLayer(tasks)
        # Assigned afterwards, because the constructor would fall back on the ambient annotations.
        layer.annotations = copy.copy(self.annotations)
        return layer
