"""The memory that the running jobs of all resident data take on each worker."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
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


class Reservations:
    """Lets a job start where its workers have room beside the jobs that they are part of."""

    def __init__(self, store: KeyStore) -> None:
        self._store = store
        self._by_job: dict[object, Reservation] = {}
        self._totals = Counter[str]()

    def allows(self, dataset: str, needs: Mapping[str, int]) -> bool:
        if self._has_enough_jobs(dataset):
            return False
        if self._fit(needs, self._totals):
            return True
        # A job can wait for a source that needs a job of another data set, so it binds only for so long.
        totals, oldest = self._totals.copy(), monotonic() - tuning.LONGEST_WAIT
        for each in self._by_job.values():
            if each.dataset != dataset and each.since < oldest:
                totals.subtract(each.needs)
        return self._fit(needs, totals)

    def take(self, job: object, dataset: str, needs: Mapping[str, int]) -> dict[str, int]:
        """Returns the workers that have to make room first, with what other jobs take on each."""
        crowded = {
            address: self._totals[address]
            for address, worker in self._store.memory(needs).items()
            if memory.must_make_room(worker, self._totals[address] + needs[address])
        }
        self._by_job[job] = Reservation(dataset, monotonic(), needs)
        self._totals.update(needs)
        return crowded

    def release(self, job: object) -> None:
        if reservation := self._by_job.pop(job, None):
            for address, nbytes in reservation.needs.items():
                self._totals[address] -= nbytes
                if not self._totals[address]:
                    del self._totals[address]

    def leftovers(self) -> list[object]:
        return [*self._by_job, *self._totals]

    def _has_enough_jobs(self, dataset: str) -> bool:
        workers = max(1, len(self._store.scheduler.running))
        jobs = [each for each in self._by_job.values() if each.dataset == dataset]
        if len(jobs) < workers:
            return False
        nbytes = sum(sum(each.needs.values()) for each in jobs)
        return len(jobs) >= tuning.MOST_IN_FLIGHT * workers or nbytes >= tuning.REPAIR_BYTES * workers

    def _fit(self, needs: Mapping[str, int], totals: Counter[str]) -> bool:
        return all(memory.may_join(m, totals[w], needs[w]) for w, m in self._store.memory(needs).items())
