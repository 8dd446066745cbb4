"""The race for one new chunk."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dask.typing import Key

from dask_ccam._compat.task_spec import GraphNode, TaskRef
from dask_ccam._protocol.marks import Mark, MarkedTask
from dask_ccam._protocol.race import Race
from dask_ccam._rechunk.plan import ChunkPlan
from dask_ccam._rechunk.worker import cut_pieces, join_pieces


class PieceRace(Race):
    """A race whose blocks are the bundles of a plan.

    Spare pieces would cost every calm run their copies and tasks, so it starts only the k that were
    chosen of each stripe, and is replaced by another choice when one of those is held up.
    """

    def __init__(self, target: Key, mark: Mark, plan: ChunkPlan, name: str, epoch: str) -> None:
        self.targets, self.k = [target], len(plan.bundles)
        # One name for the rechunk, so that Dask keeps one group of tasks and not one for each chunk.
        self.blocks = [(f"ccam-cut-{mark.terms.token}", name, i) for i in range(self.k)]
        self.homes = {key: bundle.home for key, bundle in zip(self.blocks, plan.bundles) if bundle.home}
        self._mark, self._plan, self._epoch = mark, plan, epoch

    def tasks(self) -> Mapping[Key, GraphNode]:
        mark, itemsize = Mark(self._mark.terms, "cut", self._mark.block), self._plan.assembly.itemsize
        return {
            key: MarkedTask.of(
                key, mark, cut_pieces, bundle.cuts, itemsize, self._epoch, *map(TaskRef, bundle.keys)
            )
            for key, bundle in zip(self.blocks, self._plan.bundles)
        }

    def decode(self, key: Key, target: int, arrived: Sequence[int]) -> GraphNode | None:
        solves, new = bool(self._plan.recovered), self._mark
        mark = Mark(new.terms, "decode" if solves else "join", new.block, new.shape, solves=solves)
        return MarkedTask.of(key, mark, join_pieces, self._plan.assembly, *map(TaskRef, self.blocks))
