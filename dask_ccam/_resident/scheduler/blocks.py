"""Data that the workers hold in redundant blocks, and how a job's blocks take the place of older ones."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from dask.typing import Key

from dask_ccam._clock import monotonic
from dask_ccam._codes.storage_code import StripeCode
from dask_ccam._resident.scheduler.jobs import DatasetContext, WriteJob
from dask_ccam._resident.scheduler.layout import WorkerSets

ATTEMPTS = 4  # at writing a group, before that counts as impossible
_LONGEST_PAUSE = 60.0


@dataclass(eq=False, kw_only=True)
class BlockGroup:
    """A stripe or a partition: blocks that are stored, read and repaired together."""

    code: StripeCode | None = None  # None until it is first placed
    blocks: dict[int, Key] = field(default_factory=dict)
    job: WriteJob | None = None
    next_code: StripeCode | None = None  # that of the job's blocks
    failures: int = 0
    aborts: int = 0  # a job may itself make a worker fall silent, so each gets more time than the last
    retry_at: float = 0.0
    error: dict[str, Any] | None = None
    shortage: str = ""  # why its last job failed, if for want of memory


G = TypeVar("G", bound=BlockGroup)


class BlockSet(ABC, Generic[G]):
    """Groups of blocks, and the jobs that keep them whole and spread."""

    movable = True  # whether a block may be in any domain that has no other of its group

    def __init__(self, context: DatasetContext) -> None:
        self.context = context

    @property
    @abstractmethod
    def groups(self) -> list[G]: ...

    @abstractmethod
    def advance(self, workers: WorkerSets, settled: bool) -> None:
        """Collect finished jobs and start new ones. `settled`: no worker has come or gone lately."""

    def holders(self, group: G) -> dict[int, list[str]]:
        """Who has each of the group's stored blocks that still exist."""
        found = {i: self.context.store.holders(key) for i, key in group.blocks.items()}
        return {i: held for i, held in found.items() if held and group.code and i < group.code.n}

    def is_whole(self, group: G) -> bool:
        return group.code is not None and len(self.holders(group)) >= group.code.k

    def keys(self) -> Iterator[Key]:
        for group in self.groups:
            yield from group.blocks.values()

    def _start(self, group: G, job: WriteJob, code: StripeCode) -> None:
        group.job, group.next_code = job, code
        job.start()

    def _drop(self, group: G, indices: Iterable[int]) -> None:
        keys = [group.blocks.pop(i) for i in list(indices) if i in group.blocks]
        self.context.store.release(self.context.owner, keys)

    def _collect(self, group: G, workers: WorkerSets) -> bool:
        """End the group's job if it is complete, has failed or is held up. True if it was complete."""
        if (job := group.job) is None:
            return False
        if job.is_complete():
            written = job.keep()
            self._drop(group, written if group.next_code == group.code else group.blocks)
            group.blocks |= written
            group.code, group.job, group.error = group.next_code, None, None
            group.failures, group.aborts, group.shortage = 0, 0, ""
            return True
        if job.failed or job.is_held_up(workers, patience=2.0**group.aborts):
            job.cancel()
            group.job = None
            group.aborts += not job.failed
            if job.failed:
                group.failures += 1
                group.error, group.shortage = job.error, job.shortage
                group.retry_at = monotonic() + min(_LONGEST_PAUSE, 0.02 * 2 ** min(group.failures, 20))
        return False
