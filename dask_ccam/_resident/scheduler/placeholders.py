"""Deliver the results of placeholders: tasks that stand for a product with resident data, and never run."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial

from dask.utils import key_split
from distributed.scheduler import TaskState

from dask_ccam._clock import monotonic
from dask_ccam._compat.scheduler import Failure, SchedulerAdapter, failure_from
from dask_ccam._protocol.marks import MarkedTask, find_marked
from dask_ccam._resident.scheduler.dataset import RowDataset
from dask_ccam._resident.scheduler.layout import WorkerSets
from dask_ccam._resident.scheduler.races import ProductRace, ResidentRace
from dask_ccam._resident.scheduler.registry import ResidentRegistry
from dask_ccam._resident.spec import DataLost
from dask_ccam._scheduler.boundary import Defer
from dask_ccam._scheduler.costs import Costs
from dask_ccam._scheduler.race.races import Races
from dask_ccam._scheduler.race.running import RunningRace
from dask_ccam._scheduler.side import SideTasks

MAX_ERRORS = 2
MAX_ROUNDS = 20  # with those that dying workers ended
_STALE_SECONDS = 0.1  # between two looks at whether a race had better start again


@dataclass(eq=False)
class OpenPlaceholder:
    """A placeholder whose value is owed."""

    task: MarkedTask
    race: ResidentRace | None = None
    rounds: list[Failure | None] = field(default_factory=list)  # how each earlier race ended
    refused: bool = False  # by the guard, so it needs plain blocks
    check_at: float = 0.0


@dataclass(eq=False)
class Placeholders:
    """Runs a race for each placeholder that is ready, again if need be, until it has its value."""

    adapter: SchedulerAdapter
    side: SideTasks
    races: Races
    costs: Costs
    residents: ResidentRegistry
    defer: Defer

    def __post_init__(self) -> None:
        self.open: dict[TaskState, OpenPlaceholder] = {}

    def request(self, ts: TaskState) -> None:
        """The placeholder's inputs are ready, or its result is stranded."""
        if ts not in self.open:
            task = find_marked(ts.run_spec)
            assert task
            self.open[ts] = OpenPlaceholder(task)
            self.defer(partial(self._serve, ts))

    def tick(self) -> None:
        workers = self.residents.store.workers() if self.open else None
        for ts in list(self.open):
            self._serve(ts, workers)

    def _serve(self, ts: TaskState, workers: WorkerSets | None = None) -> None:
        if ts.state == "forgotten" or (owed := self.open.get(ts)) is None:
            return
        workers = workers or self.residents.store.workers()
        if running := self.races.of(ts):
            if isinstance(owed.race, ProductRace) and owed.race.call_spares_if_late(workers, self.costs):
                running.widen()
            if not self._is_stale(ts, owed, workers):
                return
            # Releasing its blocks would not do: a decode that waits for a frozen one keeps them all.
            self.races.stop(running)
        if ts.state == "waiting" or not self.side.wanted_by_user(ts):
            del self.open[ts]
            return
        try:
            race = owed.race = self._new_race(ts, owed, self.side.new_name(), workers)
        except Exception as error:
            self._fail(ts, failure_from(error))
            return
        if race.can_finish(workers.responsive):
            owed.check_at = monotonic() + _STALE_SECONDS
            label = f"{key_split(ts.key)}-{owed.task.mark.terms.token[:8]}"
            refused = partial(self._refused, owed)
            self.races.start(race, label, {ts: ts.key}, partial(self._exhausted, ts, owed), refused)

    def _new_race(self, ts: TaskState, owed: OpenPlaceholder, name: str, workers: WorkerSets) -> ResidentRace:
        dataset = self.residents.datasets.get(str(owed.task.arguments[0]))
        if not isinstance(dataset, RowDataset):
            raise DataLost(
                f"{owed.task.arguments[0]} is not on this cluster: it was dropped, its client has closed, "
                "or the cluster was restarted"
            )
        return dataset.race(ts.key, owed.task, name, workers, plain=owed.refused)

    def _is_stale(self, ts: TaskState, owed: OpenPlaceholder, workers: WorkerSets) -> bool:
        """Whether the race waits for a straggler that a new one, after some repair, could do without."""
        if (race := owed.race) is None or monotonic() < owed.check_at:
            return False
        owed.check_at = monotonic() + _STALE_SECONDS
        lost = {block for block in race.blocks if not self.residents.store.has(block)}
        if race.can_finish(workers.healthy, lost):
            return False
        try:
            fresh = self._new_race(ts, owed, "", workers)
        except DataLost:
            return True
        unstuck = fresh.can_finish(workers.responsive) and not race.can_finish(workers.responsive, lost)
        return unstuck or fresh.can_finish(workers.healthy)

    def _refused(self, owed: OpenPlaceholder, key: object) -> None:
        if isinstance(owed.race, ProductRace) and not owed.refused:
            owed.refused = True
            owed.race.encoding.refusals.note(monotonic())
            owed.race.insist_on_plain()
            self.residents.wake()

    def _exhausted(self, ts: TaskState, owed: OpenPlaceholder, running: RunningRace) -> None:
        self.races.stop(running)
        (rounds := owed.rounds).append(running.failure)
        if len(rounds) - rounds.count(None) >= MAX_ERRORS or len(rounds) >= MAX_ROUNDS:
            lost = RuntimeError(f"{ts.key} lost too many of its blocks in each of {len(rounds)} attempts")
            self._fail(ts, running.failure or failure_from(lost))

    def _fail(self, ts: TaskState, failure: Failure) -> None:
        self.open.pop(ts, None)
        if ts.state == "no-worker":
            self.adapter.fail_held(ts, failure)
