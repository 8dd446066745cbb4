"""What resident data sees of the cluster: its keys and its workers."""

from __future__ import annotations

from collections.abc import Iterable

from distributed import Scheduler
from distributed.core import Status

from dask_ccam._compat.resident import KeyAdapter
from dask_ccam._resident.memory import WorkerMemory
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

    def memory(self, addresses: Iterable[str]) -> dict[str, WorkerMemory]:
        """Of those of the workers that have a limit."""
        found = (ws for ws in map(self.scheduler.workers.get, addresses) if ws and ws.memory_limit)
        return {ws.address: WorkerMemory.of(ws.memory_limit, ws.metrics, ws.nthreads) for ws in found}

    def with_capacity(self, addresses: Iterable[str], nbytes: float) -> frozenset[str]:
        """Those of the workers that can make room for so much."""
        addresses = frozenset(addresses)
        return addresses - {w for w, each in self.memory(addresses).items() if each.capacity < nbytes}

    def speeds(self) -> dict[str, float]:
        """Of the healthy workers, against their peers'."""
        return {worker: p.speed for worker, p in self._profiles.workers.items() if p.state == "healthy"}
