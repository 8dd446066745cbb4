"""What resident data sees of the cluster: its keys and its workers."""

from __future__ import annotations

from distributed import Scheduler
from distributed.core import Status

from dask_ccam._compat.resident import KeyAdapter
from dask_ccam._resident.scheduler.layout import WorkerSets
from dask_ccam._scheduler.health.profiles import Profiles


class KeyStore(KeyAdapter):
    """The scheduler's keys, and the state of the workers that hold them."""

    def __init__(self, scheduler: Scheduler, profiles: Profiles) -> None:
        super().__init__(scheduler)
        self._profiles = profiles

    def workers(self) -> WorkerSets:
        statuses = {address: ws.status for address, ws in self.scheduler.workers.items()}
        states = {address: self._profiles.state(address) for address in statuses}
        running = frozenset(w for w, status in statuses.items() if status == Status.running)
        silent = frozenset(w for w, state in states.items() if state == "unresponsive")
        return WorkerSets(
            present=running.union(w for w, status in statuses.items() if status == Status.paused),
            responsive=running - silent,
            healthy=frozenset(w for w in running if states[w] == "healthy"),
            silent=silent,
        )

    def speeds(self) -> dict[str, float]:
        """Of the healthy workers, against their peers'."""
        return {worker: p.speed for worker, p in self._profiles.workers.items() if p.state == "healthy"}
