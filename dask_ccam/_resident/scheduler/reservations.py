"""The memory that the running jobs of all resident data take on each worker."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._resident import memory
from dask_ccam._resident.scheduler.store import KeyStore


class Reservation(NamedTuple):
    """What one job takes, by worker."""

    dataset: str
    since: float
    needs: Mapping[str, int]


def _taken(reservations: Iterable[Reservation], worker: str) -> int:
    return sum(each.needs.get(worker, 0) for each in reservations)


class Reservations:
    """Lets a job start where its workers have room beside the jobs that they are part of."""

    def __init__(self, store: KeyStore) -> None:
        self._store = store
        self._by_job: dict[object, Reservation] = {}

    def allows(self, dataset: str, needs: Mapping[str, int]) -> bool:
        if self._has_enough_jobs(dataset):
            return False
        # A job can wait for a source that needs a job of another data set, so it binds only for so long.
        oldest = monotonic() - tuning.LONGEST_WAIT
        binding = [each for each in self._by_job.values() if each.dataset == dataset or each.since >= oldest]
        limited = self._store.memory(needs).items()
        return all(memory.may_join(worker, _taken(binding, w), needs[w]) for w, worker in limited)

    def take(self, job: object, dataset: str, needs: Mapping[str, int]) -> dict[str, int]:
        """Returns the workers that have to make room first, with what other jobs take on each."""
        limited = self._store.memory(needs)
        taken = {w: _taken(self._by_job.values(), w) for w in limited}
        self._by_job[job] = Reservation(dataset, monotonic(), needs)
        return {
            w: others for w, others in taken.items() if memory.must_make_room(limited[w], others + needs[w])
        }

    def release(self, job: object) -> None:
        self._by_job.pop(job, None)

    def leftovers(self) -> list[object]:
        return [*self._by_job]

    def _has_enough_jobs(self, dataset: str) -> bool:
        workers = max(1, len(self._store.scheduler.running))
        jobs = [each for each in self._by_job.values() if each.dataset == dataset]
        if len(jobs) < workers:
            return False
        nbytes = sum(sum(each.needs.values()) for each in jobs)
        return len(jobs) >= tuning.MOST_IN_FLIGHT * workers or nbytes >= tuning.REPAIR_BYTES * workers
