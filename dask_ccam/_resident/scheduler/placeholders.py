"""Deliver the results of placeholders: tasks that stand for a product with resident data, and never run."""

from __future__ import annotations

from dataclasses import dataclass

from dask.typing import Key
from dask.utils import key_split
from distributed.scheduler import TaskState

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._compat.scheduler import HOLD, Placement
from dask_ccam._protocol.marks import MarkedTask, find_marked
from dask_ccam._resident.scheduler.layout import WorkerSets
from dask_ccam._resident.scheduler.races import ProductRace, ResidentRace
from dask_ccam._resident.scheduler.reads import race_for
from dask_ccam._resident.scheduler.registry import ResidentRegistry
from dask_ccam._resident.spec import PLACEHOLDER, DataLost
from dask_ccam._scheduler.costs import Costs
from dask_ccam._scheduler.race.delivery import Deliveries, Delivery
from dask_ccam._scheduler.race.running import RunningRace
from dask_ccam._scheduler.tasks import TaskRecord


class OpenPlaceholder(Delivery[WorkerSets]):
    """A placeholder whose value is owed."""

    patient = True  # a repair may be on its way
    _race: ResidentRace

    def __init__(self, key: Key, task: MarkedTask, residents: ResidentRegistry, costs: Costs) -> None:
        super().__init__(f"{key_split(key)}-{task.mark.terms.token[:8]}", {key: key})
        self._key, self._task, self._residents, self._costs = key, task, residents, costs
        self._needs_plain = False
        self._check_at = 0.0

    def plan(self, owed: list[Key], name: str, workers: WorkerSets) -> ResidentRace | Exception | None:
        if self._residents.store.scheduler.tasks[self._key].state == "waiting":
            return None
        try:
            self._race = self._new_race(name, workers)
        except Exception as error:
            return error
        self._check_at = monotonic() + tuning.RETRY_PAUSE
        return self._race if self._race.can_finish(workers.responsive) else None

    def _new_race(self, name: str, workers: WorkerSets) -> ResidentRace:
        dataset = self._residents.datasets.get(str(self._task.arguments[0]))
        if dataset is None:
            raise DataLost(
                f"{self._task.arguments[0]} is not on this cluster: it was dropped, its client has closed, "
                "or the cluster was restarted"
            )
        return race_for(dataset, self._key, self._task, name, workers, plain=self._needs_plain)

    def review(self, running: RunningRace, workers: WorkerSets) -> bool:
        if isinstance(self._race, ProductRace) and self._race.call_spares_if_late(workers, self._costs):
            running.start_blocks()
        if monotonic() < self._check_at:
            return True
        self._check_at = monotonic() + tuning.RETRY_PAUSE
        return not self._is_stale(running, workers)

    def _is_stale(self, running: RunningRace, workers: WorkerSets) -> bool:
        """Whether the race waits for a straggler that a new one, after some repair, could do without."""
        if self._race.can_finish(workers.healthy, running):
            return False
        try:
            fresh = self._new_race("", workers)
        except DataLost:
            return True
        stuck = not self._race.can_finish(workers.responsive, running)
        return fresh.can_finish(workers.responsive if stuck else workers.healthy)

    def refused(self) -> None:
        if isinstance(self._race, ProductRace) and not self._needs_plain:
            self._needs_plain = True
            self._race.encoding.refusals.note(monotonic())
            self._race.insist_on_plain()
            self._residents.wake()


def _is_placeholder(record: TaskRecord) -> bool:
    return bool(record.mark and record.mark.role == PLACEHOLDER)


@dataclass(eq=False)
class Placeholders(Deliveries[WorkerSets, OpenPlaceholder]):
    """Delivers each placeholder that is ready."""

    residents: ResidentRegistry

    def view(self) -> WorkerSets:
        return self.residents.store.workers()

    def place(self, ts: TaskState, record: TaskRecord) -> Placement:
        return HOLD if record.mark and self.rescue(ts) else None

    def rescue(self, ts: TaskState) -> bool:
        """A placeholder is delivered when its inputs are ready, and again when its result is stranded."""
        if (found := _is_placeholder(self.tasks.peek(ts))) and ts.key not in self.open:
            task = find_marked(ts.run_spec)
            assert task
            self.deliver(OpenPlaceholder(ts.key, task, self.residents, self.costs))
        return found

    def stand_down(self) -> None:
        """They stay, since nobody else can deliver them."""
        for ts, record in list(self.tasks.records.items()):
            if _is_placeholder(record):
                self.tasks.protect(ts, record.submission, rescue=True)
