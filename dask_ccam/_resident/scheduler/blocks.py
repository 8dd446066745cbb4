"""The storage engine: groups of redundant blocks, and the one loop that keeps them whole and spread.

A code is a subclass of `BlockSet`. It says which job a group needs. The loop looks at the groups that
something has happened to, and at all of them now and then; it starts, collects and retries their jobs.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from dask.typing import Key

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._codes.storage_code import StripeCode
from dask_ccam._resident.scheduler.jobs import DatasetContext, WriteJob
from dask_ccam._resident.scheduler.layout import WorkerSets, spare_domains
from dask_ccam._resident.spec import PlacingProgress


@dataclass(eq=False, kw_only=True)
class BlockGroup:
    """A stripe or a partition: blocks that are stored, read and repaired together."""

    code: StripeCode | None = None  # None until it is chosen
    blocks: dict[int, Key] = field(default_factory=dict)
    coded: bool = False  # its blocks have been written once
    lost: bool = False  # for good
    failures: int = 0
    aborts: int = 0  # a job may itself make a worker fall silent, so each gets more time than the last
    retry_at: float = 0.0
    error: dict[str, Any] | None = None
    shortage: str = ""  # why its last job failed, if for want of memory


G = TypeVar("G", bound=BlockGroup)


class BlockSet(ABC, Generic[G]):
    """Groups of blocks in one code, and the jobs that write them."""

    groups: Collection[G]
    movable = True  # whether a block may be in any domain that has no other of its group

    def __init__(self, context: DatasetContext) -> None:
        self.context = context
        self.jobs: dict[G, WriteJob] = {}
        self._to_review: dict[G, None] = {}
        self._loads = Counter[str]()  # blocks by worker, with those on their way
        self._audit_at = 0.0
        self._audited: tuple[WorkerSets, bool] | None = None

    # What a code decides

    @abstractmethod
    def _repair(self, group: G, workers: WorkerSets, settled: bool) -> WriteJob | None:
        """The job that the group needs next, if one can be made now."""

    @abstractmethod
    def _on_written(self, group: G, job: WriteJob) -> None: ...

    @abstractmethod
    def _on_failed(self, group: G) -> None: ...

    def _retire_if_spent(self, group: G) -> bool:
        return False

    @abstractmethod
    def phase(self) -> str:
        """The state of the data where its spares do not decide that: lost, recomputing or encoding."""

    @abstractmethod
    def progress(self) -> PlacingProgress: ...

    # What there is

    def holders(self, group: G) -> dict[int, list[str]]:
        """Who has each of the group's stored blocks that still exist."""
        found = {i: self.context.store.holders(key) for i, key in group.blocks.items()}
        return {i: held for i, held in found.items() if held and group.code and i < group.code.n}

    def is_whole(self, group: G) -> bool:
        return group.code is not None and len(self.holders(group)) >= group.code.k

    def keys(self) -> Iterator[Key]:
        for group in self.groups:
            yield from group.blocks.values()

    def own_keys(self) -> Iterable[Key]:
        """Those that count as its storage."""
        return self.keys()

    def data_keys(self) -> Iterable[Key]:
        """Those of them that would be needed with no redundancy."""
        needed = (key for g in self.groups for i, key in g.blocks.items() if g.code and i < g.code.k)
        return set(self.own_keys()).intersection(needed)

    def keepers(self) -> list[str]:
        """The data sets that hold what was asked of this one."""
        return [self.context.name]

    def width(self) -> int:
        return max((group.code.n for group in self.groups if group.code), default=1)

    def spare(self, workers: WorkerSets) -> int:
        return min(self._spare_of(group, workers) for group in self.groups)

    def _spare_of(self, group: G, workers: WorkerSets) -> int:
        return spare_domains(self.holders(group), group.code.k, workers) if group.code else -1

    def is_working(self) -> bool:
        return bool(self.jobs)

    def is_empty(self) -> bool:
        return False

    # The loop

    def review(self, group: G) -> None:
        self._to_review[group] = None
        self.context.wake()

    def audit_within(self, seconds: float = 0.0) -> None:
        self._audit_at = min(self._audit_at, monotonic() + seconds)

    def advance(self, workers: WorkerSets, settled: bool) -> None:
        """Collect finished jobs and start new ones. `settled`: no worker has come or gone lately."""
        running = set()  # a job may be that of several groups
        for group, job in list(self.jobs.items()):
            if job not in running and not self._collect(group, job, workers):
                running.add(job)
        if (workers, settled) != self._audited or monotonic() >= self._audit_at:
            self._audit(workers, settled)
        self._start_jobs(workers, settled)

    def retire_spent(self) -> None:
        """Free at once the blocks that only served what has just been released."""
        for group in list(self._to_review):
            self._retire_if_spent(group)

    def close(self) -> None:
        for group in list(self.jobs):
            self._cancel(group)
        self.context.store.release(self.context.owner, list(self.keys()))

    def _audit(self, workers: WorkerSets, settled: bool) -> None:
        self._audited = workers, settled
        # Retirement and rebalancing move blocks without telling anyone, so every group is looked at.
        self._audit_at = monotonic() + tuning.RECONSIDER + tuning.AUDIT_PER_GROUP * len(self.groups)
        self._to_review |= dict.fromkeys(self.groups)
        self._loads = Counter(w for key in self.keys() for w in self.context.store.holders(key))
        self._loads.update(home for job in self.jobs.values() for home in job.destinations())

    def _start_jobs(self, workers: WorkerSets, settled: bool) -> None:
        deadline = monotonic() + tuning.WORK_SLICE
        for group in list(self._to_review):
            if monotonic() >= deadline:
                self.context.wake()
                return
            if self._retire_if_spent(group) or group.lost or group in self.jobs:
                pass
            elif monotonic() < group.retry_at:
                self.audit_within(group.retry_at - monotonic())
            elif job := self._repair(group, workers, settled):
                if not job.fits():
                    return
                self.jobs[group] = job
                self._loads.update(job.destinations())
                job.start()
            self._to_review.pop(group, None)

    def _collect(self, group: G, job: WriteJob, workers: WorkerSets) -> bool:
        """End the job if it is complete, has failed or is held up. Returns whether it has ended."""
        if job.is_complete():
            written = job.keep()
            # A source that is computed again may differ, so no older block goes with what comes from it.
            self._drop(group, written if job.code == group.code and not job.revives else group.blocks)
            group.blocks |= written
            group.code, group.error = job.code, None
            group.failures, group.aborts, group.shortage = 0, 0, ""
            self._on_written(group, job)
        elif job.failed:
            group.failures += 1
            group.error, group.shortage = job.error, job.shortage
            group.retry_at = monotonic() + min(tuning.LONGEST_PAUSE, 0.02 * 2 ** min(group.failures, 20))
            self._on_failed(group)
        elif job.is_held_up(workers, patience=2.0**group.aborts):
            group.aborts += 1
        else:
            return False
        self._cancel(group)
        self._to_review[group] = None
        return True

    def _cancel(self, group: G) -> None:
        if job := self.jobs.pop(group, None):
            job.cancel()

    def _drop(self, group: G, indices: Iterable[int]) -> None:
        self._release([group.blocks.pop(i) for i in list(indices) if i in group.blocks])

    def _release(self, keys: list[Key]) -> None:
        self.context.store.release(self.context.owner, keys)

    def _idlest(self, candidates: Collection[str], nbytes: float, workers: WorkerSets) -> list[str]:
        """The best builders for a step of that size: with room for it, healthy, and building the least."""
        able = self.context.store.with_capacity(candidates, nbytes)
        busy = Counter(job.builder for job in set(self.jobs.values()))
        ranks = {w: (w not in able, w not in workers.healthy, busy[w]) for w in candidates}
        best = min(ranks.values())
        return sorted(worker for worker, rank in ranks.items() if rank == best)
