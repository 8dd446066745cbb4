"""The tasks that race a group's plain ones, which the client and the scheduler both build."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from dask.typing import Key

from dask_ccam._codes.lagrange import LagrangeCode
from dask_ccam._compat.task_spec import GraphNode, TaskRef
from dask_ccam._polynomial import worker
from dask_ccam._polynomial.marks import MapTask
from dask_ccam._polynomial.plan import GroupCode
from dask_ccam._products.coding.race import refs
from dask_ccam._products.coding.static import decoding_tasks
from dask_ccam._protocol.marks import MarkedTask
from dask_ccam._protocol.race import Race


class MapRace(Race):
    """A Lagrange-coded group or, without a code, one block and its copies."""

    def __init__(
        self, plain: Mapping[Key, MapTask], code: LagrangeCode | None, numbers: range, name: str
    ) -> None:
        """`numbers` are the places of its tasks among the n of the group."""
        self._plain, self._code, self.numbers = list(plain.values()), code, numbers
        self.k = code.needed if code else 1
        self.targets = list(plain)
        kind = "mixture" if code else "replica"
        self.blocks = [*plain, *((f"ccam-{kind}-{name}", i) for i in numbers[len(plain) :])]

    def tasks(self) -> dict[Key, GraphNode]:
        first = self._plain[0]
        mark, sources = replace(first.mark, role="evaluation", final=False), [t.source for t in self._plain]
        return {
            key: MarkedTask.of(
                key, mark, worker.evaluate_mixture, first.function, self._code, index, refs(sources)
            )
            if self._code
            else MarkedTask.of(key, mark, worker.evaluate, first.function, TaskRef(first.source))
            for index, key in enumerate(self.blocks)
            if index >= len(sources)
        }

    def original(self, block: int) -> int:
        return block if self._code else 0

    def decode(self, key: Key, target: int, arrived: Sequence[int]) -> GraphNode | None:
        # A target that has arrived is owed only because it is stranded, so it cannot be read.
        others = [block for block in arrived if block != target]
        if not (chosen := self._code.choose(target, others) if self._code else tuple(others[:1])):
            return None
        mark, values = self._plain[target].mark, refs(self.blocks[block] for block in chosen)
        mark = replace(mark, role="decode", flops=6.0 * len(chosen) * math.prod(mark.shape))
        return MarkedTask.of(key, mark, worker.decode, self._code, target, chosen, values)

    def tasks_without(self, lost: Collection[int]) -> dict[Key, GraphNode]:
        """Tasks to lay over the plain ones, so that the group does without the tasks of these numbers."""
        arrived = [block for block, number in enumerate(self.numbers) if number not in lost]
        fallbacks = {target: task.call for target, task in enumerate(self._plain) if target not in arrived}
        return decoding_tasks(self, arrived, fallbacks)


def races_of(plain: Mapping[Key, MapTask], code: GroupCode, name: str) -> list[MapRace]:
    """Copies of one block say nothing about another, so each replicated block has a race of its own."""
    if code.lagrange:
        return [MapRace(plain, code.lagrange, range(code.n), name)]
    return [
        MapRace({key: task}, None, range(index, code.n, code.k), name)
        for index, (key, task) in enumerate(plain.items())
    ]
