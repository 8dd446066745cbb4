"""Row partitions for gradient coding.

The workers form s + 1 teams, and each team holds every partition once. Any s failures leave a team
whole, and the sum of its members' messages is the answer. That is a gradient code whose weights are all
0 or 1, so decoding neither magnifies rounding errors nor disturbs integers, NaN or Inf.
"""

from __future__ import annotations

from itertools import accumulate, pairwise

import numpy as np

from dask_ccam._codes.storage_code import StripeCode
from dask_ccam._compat.task_spec import List, TaskRef
from dask_ccam._resident.memory import BLOCK_COPIES
from dask_ccam._resident.scheduler.jobs import DatasetContext, WriteJob
from dask_ccam._resident.scheduler.layout import WorkerSets, form_teams, share_out
from dask_ccam._resident.scheduler.rows import RowBlocks, SourceKeys
from dask_ccam._resident.spec import ReplicatedSpec
from dask_ccam._resident.worker import store_partition


class Replicas(RowBlocks):
    """Block t of a partition is team t's copy."""

    movable = False

    def __init__(self, context: DatasetContext, spec: ReplicatedSpec) -> None:
        spans = (range(*edges) for edges in pairwise([0, *accumulate(spec.heights)]))
        super().__init__(context, spans, SourceKeys(context, spec.source))
        self.spec = spec
        self.teams: list[list[str]] = [[] for _ in range(spec.redundancy + 1)]
        self._code = StripeCode("replication", 1, len(self.teams), np.dtype(object))

    def _start_jobs(self, workers: WorkerSets, settled: bool) -> None:
        self.teams = form_teams(self.teams, self.spec.width, workers)
        holders = [self.holders(group) for group in self.groups]
        # A copy on its way counts as there, or the partitions would be shared out anew at every turn.
        expected = [
            held | {t: [group.job.homes[key]] for t, key in group.job.results.items()} if group.job else held
            for group, held in zip(self.groups, holders)
        ]
        shares = [
            share_out(team, [held.get(t, ()) for held in expected], self.spec.heights, workers)
            for t, team in enumerate(self.teams)
        ]
        for index, group in self._idle_groups():
            wanted = {t: home for t, share in enumerate(shares) if (home := share[index])}
            homes = {t: home for t, home in wanted.items() if home not in holders[index].get(t, ())}
            if homes and (job := self._copy(index, homes, holders[index], workers)):
                if not job.fits():
                    return
                self._start(group, job, self._code)

    def _copy(
        self, index: int, homes: dict[int, str], holders: dict[int, list[str]], workers: WorkerSets
    ) -> WriteJob | None:
        group, job = self.groups[index], WriteJob(self.context)
        arrays: TaskRef | List
        if reachable := [t for t, held in holders.items() if workers.responsive.intersection(held)]:
            nearest = min(reachable, key=lambda t: min(map(workers.rank, holders[t])))
            arrays = job.read(group.blocks[nearest], workers)
        elif not holders and self._revive(index, job):
            arrays = List(*map(TaskRef, self.spec.source[index]))
            for key in self.spec.source[index]:
                for holder in set(self.context.store.holders(key)).difference(homes.values()):
                    job.need(holder, self.context.store.nbytes(key))
        else:
            return None
        for t, home in homes.items():
            job.results[t] = job.add("partition", home, store_partition, arrays, len(group.rows)).key
            job.need(home, BLOCK_COPIES * len(group.rows) * self.spec.row_bytes)
        return job
