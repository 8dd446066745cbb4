"""How one new chunk is raced for, and when its choice of blocks is made anew."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from dask.typing import Key
from distributed.scheduler import TaskState

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._compat.task_spec import GraphNode, TaskRef
from dask_ccam._protocol.marks import Mark, MarkedTask
from dask_ccam._protocol.race import Race
from dask_ccam._rechunk.plan import ChunkPlan, Detour, Source
from dask_ccam._rechunk.sources import Sources
from dask_ccam._rechunk.worker import cut_pieces, join_pieces
from dask_ccam._scheduler.race.delivery import Delivery
from dask_ccam._scheduler.race.running import RunningRace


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


class OwedChunk(Delivery[Sources]):
    """A new chunk whose value is still to be delivered."""

    max_rounds = 8

    def __init__(
        self, key: Key, task: MarkedTask, priority: tuple[float, ...], epoch: str, undecodable: set[Key]
    ) -> None:
        """It adds to `undecodable` the old chunks that the guard has refused to decode."""
        super().__init__(f"rechunk-{task.mark.terms.token[:8]} {list(task.mark.block)}", {key: key})
        self.key, self.priority, self.nbytes = key, priority, task.mark.nbytes
        self.awaited: Key | None = None  # the old chunk for want of which it has no plan
        self.recomputes = False  # its race waits for an old chunk, which may itself come from a rechunk
        self._task, self._epoch, self._undecodable = task, epoch, undecodable
        self._decoded: list[Key] = []
        self._replans, self._replan_at = 0, 0.0

    def _old_chunks(self) -> list[Key]:
        return [ref.key for ref in self._task.arguments[1:]]

    def _choose(self, sources: Sources) -> ChunkPlan | Key:
        """A plan, or the key of an old chunk that can be neither read nor decoded."""
        routes: list[Source | Detour] = []
        for key in self._old_chunks():
            if (route := sources.route(key)) is None:
                return key
            routes.append(route)
        return ChunkPlan(
            self._task.arguments[0], routes, self._task.mark.terms.dtype.itemsize, sources.budget
        )

    def plan(self, owed: list[Key], name: str, sources: Sources) -> PieceRace | None:
        if not isinstance(plan := self._choose(sources), ChunkPlan):
            self.awaited = plan
            return None
        old = self._old_chunks()
        self._decoded = [old[i] for i in plan.recovered]
        # The pause doubles with each new plan, in case it is the cutting that silences workers.
        self._replan_at = monotonic() + tuning.TICK * (2 ** min(self._replans, 12) - 1)
        self.recomputes = any(not sources.is_held(b.keys[0]) for b in plan.bundles if not b.home)
        return PieceRace(self.key, self._task.mark, plan, name, self._epoch)

    def prepare(self, ts: TaskState) -> None:
        """A cut runs where its blocks are, whatever resources the user asked for the new chunk."""
        ts.resource_restrictions = None

    def review(self, running: RunningRace, sources: Sources) -> bool:
        """A race that waits for a straggler is replaced, unless a new choice of blocks would wait too."""
        if monotonic() < self._replan_at:
            return True
        places = map(running.whereabouts, running.race.homes)
        if not (stragglers := set().union(*filter(sources.workers.healthy.isdisjoint, places))):
            return True
        plan = self._choose(sources)
        if isinstance(plan, ChunkPlan) and stragglers <= {bundle.home for bundle in plan.bundles}:
            return True
        self._replans += 1
        return False

    def refused(self) -> None:
        self._undecodable.update(self._decoded)
