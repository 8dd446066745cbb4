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
from dask_ccam._resident.scheduler.rows import RowBlocks, RowGroup, SourceKeys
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
        self._shares: list[list[str | None]] = []  # for each team, the home of each partition

    def width(self) -> int:
        return sum(map(len, self.teams))

    def _audit(self, workers: WorkerSets, settled: bool) -> None:
        super()._audit(workers, settled)
        self.teams = form_teams(self.teams, self.spec.width, workers)
        expected = [self.holders(group) for group in self.groups]
        # A copy on its way counts as there, or the partitions would be shared out anew at every turn.
        for group, job in self.jobs.items():
            expected[group.index] |= {t: [job.homes[key]] for t, key in job.results.items()}
        self._shares = [
            share_out(team, [held.get(t, ()) for held in expected], self.spec.heights, workers)
            for t, team in enumerate(self.teams)
        ]

    def _repair(self, group: RowGroup, workers: WorkerSets, settled: bool) -> WriteJob | None:
        holders, job = self.holders(group), WriteJob(self.context, self._code)
        wanted = {t: home for t, share in enumerate(self._shares) if (home := share[group.index])}
        if not (homes := {t: home for t, home in wanted.items() if home not in holders.get(t, ())}):
            return None
        arrays: TaskRef | List
        if any(map(workers.responsive.intersection, holders.values())):
            arrays = job.read(group.blocks[workers.best_first(holders)[0]], workers)
        elif not holders and self._revive(group, job):
            arrays = List(*map(TaskRef, self.spec.source[group.index]))
            for key in self.spec.source[group.index]:
                for holder in self.context.store.holders(key):
                    if holder not in homes.values():
                        job.need(holder, self.context.store.nbytes(key))
        else:
            return None
        for t, home in homes.items():
            job.results[t] = job.add("partition", home, store_partition, arrays, len(group.rows)).key
            job.need(home, BLOCK_COPIES * len(group.rows) * self.spec.row_bytes)
        return job
