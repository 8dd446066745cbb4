"""The contract between a code and the scheduler plugin: n blocks race, and any k win."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType

from dask.typing import Key

from dask_ccam._compat.task_spec import GraphNode


class Race(ABC):
    """Coded blocks from which some keys of the user's graph, the targets, can be decoded.

    The plugin runs the tasks beside the user's graph, which never depends on them. A decoded value is
    filed under its target's key, as if the target's own task had produced it.
    """

    k: int
    targets: Sequence[Key]
    blocks: Sequence[Key]  # all n. A systematic code lists its targets first; other targets are held back
    homes: Mapping[Key, str] = MappingProxyType({})  # the worker of each task that can run nowhere else
    joint = False  # one decode gives all the targets

    @abstractmethod
    def tasks(self) -> Mapping[Key, GraphNode]:
        """The tasks behind every block that is not a target. They may depend on keys of the user's graph."""

    def original(self, block: int) -> int:
        """The first of the blocks with this one's value. Copies of a block count once towards k."""
        return block

    @abstractmethod
    def decode(self, key: Key, target: int, arrived: Sequence[int]) -> GraphNode | None:
        """The task `key` that gives `targets[target]`, or None if these blocks do not determine it.

        `arrived` indexes `blocks`, those cheapest to fetch first. The task depends on some of them and
        on nothing else. It raises `InaccurateDecode` if its result would not be accurate. In a joint race
        `target` is 0, and the task gives a list of all the targets.
        """
