"""The contract between a code and the scheduler plugin: n blocks race, and any k win."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol

from dask.typing import Key

from dask_ccam._compat.task_spec import GraphNode


class Race(Protocol):
    """Coded blocks from which some keys of the user's graph, the targets, can be decoded.

    The plugin runs the tasks beside the user's graph, which never depends on them. A decoded value is
    filed under its target's key, as if the target's own task had produced it.
    """

    @property
    def k(self) -> int: ...

    @property
    def targets(self) -> Sequence[Key]: ...

    @property
    def blocks(self) -> Sequence[Key]:
        """The n coded blocks. A systematic code lists its targets first; other targets are held back."""

    @property
    def homes(self) -> Mapping[Key, str]:
        """The worker of each task that can run nowhere else."""

    def tasks(self) -> Mapping[Key, GraphNode]:
        """The tasks behind every block that is not a target. They may depend on keys of the user's graph."""

    def original(self, block: int) -> int:
        """The first of the blocks with this one's value. Copies of a block count once towards k."""

    def decode(self, key: Key, target: int, arrived: Sequence[int]) -> GraphNode | None:
        """The task `key` that gives `targets[target]`, or None if these blocks do not determine it.

        `arrived` indexes `blocks`, those cheapest to fetch first. The task depends on some of them and
        on nothing else. It raises `InaccurateDecode` if its result would not be accurate. In a joint race
        `target` is 0, and the task gives a list of all the targets.
        """
