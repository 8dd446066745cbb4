"""Deliver the results of placeholders: tasks that stand for a product with resident data, and never run."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from dask.utils import key_split
from distributed.scheduler import TaskState

from dask_ccam._compat.scheduler import Failure, SchedulerAdapter, failure_from
from dask_ccam._protocol.marks import find_marked
from dask_ccam._resident.scheduler.registry import Residents
from dask_ccam._scheduler.boundary import Defer
from dask_ccam._scheduler.race.races import Races
from dask_ccam._scheduler.race.running import RunningRace
from dask_ccam._scheduler.side import SideTasks

MAX_ERRORS = 2
MAX_ROUNDS = 20  # with those that dying workers ended


@dataclass(eq=False)
class Placeholders:
    """Runs a race for each placeholder that is ready, again if need be, until it has its value."""

    adapter: SchedulerAdapter
    side: SideTasks
    races: Races
    residents: Residents
    defer: Defer

    def __post_init__(self) -> None:
        self.open: dict[TaskState, list[Failure | None]] = {}  # with how each earlier round ended

    def request(self, ts: TaskState) -> None:
        """The placeholder's inputs are ready, or its result is stranded."""
        if ts not in self.open:
            self.open[ts] = []
            self.defer(partial(self._serve, ts))

    def tick(self) -> None:
        for ts in list(self.open):
            self._serve(ts)

    def _serve(self, ts: TaskState) -> None:
        if ts.state == "forgotten" or ts not in self.open or self.races.of(ts):
            return
        if ts.state == "waiting" or not self.side.wanted_by_user(ts):
            del self.open[ts]
            return
        task = find_marked(ts.run_spec)
        assert task
        try:
            race = self.residents.race_for(ts.key, task, self.side.new_name())
        except Exception as error:
            self._fail(ts, failure_from(error))
            return
        if race is not None:
            label = f"{key_split(ts.key)}-{task.mark.terms.token[:8]}"
            self.races.start(race, label, {ts: ts.key}, partial(self._exhausted, ts), self.residents.refused)

    def _exhausted(self, ts: TaskState, running: RunningRace) -> None:
        self.races.stop(running)
        rounds = self.open.setdefault(ts, [])
        rounds.append(running.failure)
        if len(rounds) - rounds.count(None) >= MAX_ERRORS or len(rounds) >= MAX_ROUNDS:
            lost = RuntimeError(f"{ts.key} lost too many of its blocks in each of {len(rounds)} attempts")
            self._fail(ts, running.failure or failure_from(lost))

    def _fail(self, ts: TaskState, failure: Failure) -> None:
        del self.open[ts]
        if ts.state == "no-worker":
            self.adapter.fail_held(ts, failure)
