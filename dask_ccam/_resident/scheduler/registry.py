"""Every resident data set of one scheduler, and the gates that are waiting for them."""

from __future__ import annotations

import asyncio
import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

from dask.typing import Key

from dask_ccam._protocol.marks import MarkedTask
from dask_ccam._protocol.race import Race
from dask_ccam._protocol.snapshot import ResidentRow
from dask_ccam._resident.scheduler.dataset import Dataset, Status
from dask_ccam._resident.scheduler.jobs import Site
from dask_ccam._resident.scheduler.layout import Workers
from dask_ccam._resident.scheduler.races import ResidentRace, StripeRace
from dask_ccam._resident.scheduler.store import Store
from dask_ccam._resident.spec import ResidentDataLost
from dask_ccam._scheduler.health.profiles import Profiles
from dask_ccam._scheduler.side import SideTasks

# Retirement and rebalancing move blocks without telling anyone, so they are also looked for on a timer.
_SURVEY_SECONDS = 0.5
# Moving blocks is dear, so a worker keeps its place in every plan through a silence this short.
_EXCUSED_SECONDS = 2.0


@dataclass
class OpenGate:
    task: MarkedTask
    race: ResidentRace | None = None
    refused: bool = False  # by the guard, so it needs plain blocks
    remember_until: float = 0.0  # a result stranded on a straggler looks finished, yet is asked for again


class Residents:
    def __init__(self, side: SideTasks, profiles: Profiles) -> None:
        self._side = side
        self._store = Store(side.scheduler, profiles)
        self._datasets: dict[str, Dataset] = {}
        self._gates: dict[Key, OpenGate] = {}
        self._surveyed = self._workers_changed = monotonic()
        self._silent: dict[str, float] = {}  # since when
        self._wakeup: asyncio.Handle | None = None
        self.handlers: dict[str, Callable[..., Any]] = {
            "ccam_resident_create": self._create,
            "ccam_resident_status": self._status,
            "ccam_resident_drop": self._drop,
        }

    # Requests from clients and workers

    def _create(self, name: str, spec: bytes, client: str, patience: float) -> None:
        site = Site(name, self._store, self._side, self._wake)
        self._datasets[name] = Dataset(site, pickle.loads(spec), client, patience)
        self._wake()

    def _status(self, name: str) -> Status | None:
        dataset = self._datasets.get(name)
        return dataset.status(self._store.workers()) if dataset else None

    def _drop(self, name: str) -> None:
        if dataset := self._datasets.pop(name, None):
            dataset.close()

    # Calls from the extension

    def refused(self, key: Key) -> None:
        if gate := self._gates.get(key):
            gate.refused, gate.remember_until = True, monotonic() + _SURVEY_SECONDS
            if isinstance(gate.race, StripeRace):
                gate.race.insist_on_plain()
            self._wake()

    def race_for(self, key: Key, task: MarkedTask, name: str) -> Race | None:
        gate = self._gates.setdefault(key, OpenGate(task))
        gate.race, gate.remember_until = None, monotonic() + _SURVEY_SECONDS * gate.refused
        workers = self._store.workers()
        race = self._new_race(key, gate, name, workers)
        gate.race = race if race.can_finish(workers.responsive) else None
        return gate.race

    def tick(self) -> None:
        if (self._datasets or self._gates) and monotonic() - self._surveyed >= _SURVEY_SECONDS:
            self._survey()
        elif self._gates:
            self._watch_gates(self._store.workers())

    def worker_added(self, address: str) -> None:
        self._workers_changed = monotonic()
        self._wake()

    def worker_removed(self, address: str) -> None:
        self.worker_added(address)

    def client_removed(self, client: str) -> None:
        for dataset in self._datasets.values():
            if dataset.client == client:
                dataset.lease_ended()
        self._wake()

    def clear(self) -> None:
        self._gates.clear()
        for name in list(self._datasets):
            self._drop(name)

    def rows(self) -> list[ResidentRow]:
        workers = self._store.workers()
        return [dataset.row(workers) for dataset in self._datasets.values()]

    def leftovers(self) -> list[str]:
        return [*self._datasets, *(f"gate {key}" for key in self._gates)]

    # Upkeep

    def _wake(self) -> None:
        if self._datasets and self._wakeup is None:
            self._wakeup = asyncio.get_running_loop().call_later(0.005, self._survey)

    def _survey(self) -> None:
        if self._wakeup:
            self._wakeup.cancel()
        if monotonic() - self._surveyed > _EXCUSED_SECONDS:
            self._silent.clear()  # nobody was watching
        self._wakeup, self._surveyed = None, monotonic()
        if abandoned := {name for name, dataset in self._datasets.items() if dataset.is_abandoned()}:
            for name in abandoned - {str(gate.arguments[0]) for gate in self._store.unfinished_gates()}:
                self._drop(name)
        workers = self._store.workers()
        self._watch_gates(workers)
        self._silent = {w: self._silent.get(w, self._surveyed) for w in workers.present - workers.responsive}
        excused = {w for w, since in self._silent.items() if self._surveyed - since < _EXCUSED_SECONDS}
        workers = replace(workers, responsive=workers.responsive | excused)
        for dataset in self._datasets.values():
            dataset.advance(workers, self._surveyed - self._workers_changed)

    def _new_race(self, key: Key, gate: OpenGate, name: str, workers: Workers) -> ResidentRace:
        dataset = self._datasets.get(str(gate.task.arguments[0]))
        if dataset is None:
            raise ResidentDataLost(
                f"{gate.task.arguments[0]} is not on this cluster: it was dropped, its client has closed, "
                "or the cluster was restarted"
            )
        race = dataset.race(key, gate.task, name, workers)
        if gate.refused and isinstance(race, StripeRace):
            race.insist_on_plain()
        return race

    def _watch_gates(self, workers: Workers) -> None:
        for key, gate in list(self._gates.items()):
            if gate.race and not any(map(self._store.has, gate.race.blocks)):
                gate.race = None
            if gate.race and self._is_stale(key, gate, gate.race, workers):
                self._side.release(gate.race.blocks)  # the plugin finds it exhausted, and asks for another
                gate.race = None
            elif not gate.race and not self._store.is_unfinished(key) and monotonic() > gate.remember_until:
                del self._gates[key]

    def _is_stale(self, key: Key, gate: OpenGate, race: ResidentRace, workers: Workers) -> bool:
        """Whether the race waits for a straggler that a new one, after some repair, could do without."""
        lost = {block for block in race.blocks if not self._store.has(block)}
        if race.can_finish(workers.healthy, lost):
            return False
        try:
            fresh = self._new_race(key, gate, "", workers)
        except ResidentDataLost:
            return True
        unstuck = fresh.can_finish(workers.responsive) and not race.can_finish(workers.responsive, lost)
        return unstuck or fresh.can_finish(workers.healthy)
