"""Deliver the results of gates: tasks that stand for a product with resident data, and never run."""

from __future__ import annotations

from functools import partial

from dask.utils import key_split
from distributed.scheduler import TaskState

from dask_ccam._compat.scheduler import Failure, failure_from
from dask_ccam._protocol.marks import find_marked
from dask_ccam._resident.scheduler.registry import Residents
from dask_ccam._scheduler.context import Context
from dask_ccam._scheduler.race.races import Races
from dask_ccam._scheduler.race.running import Heat

MAX_ERRORS = 2
MAX_ROUNDS = 20  # with those that dying workers ended


class Gates:
    def __init__(self, context: Context, races: Races, residents: Residents) -> None:
        self._c = context
        self._races = races
        self._residents = residents
        self.open: dict[TaskState, list[Failure | None]] = {}  # with how each earlier round ended

    def request(self, ts: TaskState) -> None:
        """The gate's inputs are ready, or its result is stranded."""
        if ts not in self.open:
            self.open[ts] = []
            self._c.defer(partial(self._serve, ts))

    def tick(self) -> None:
        for ts in list(self.open):
            self._serve(ts)

    def _serve(self, ts: TaskState) -> None:
        if ts.state == "forgotten" or ts not in self.open or self._races.of(ts):
            return
        if ts.state == "waiting" or not self._c.side.wanted_by_user(ts):
            del self.open[ts]
            return
        task = find_marked(ts.run_spec)
        assert task
        try:
            race = self._residents.race_for(ts.key, task, self._c.side.new_name())
        except Exception as error:
            self._fail(ts, failure_from(error))
            return
        if race is not None:
            label = f"{key_split(ts.key)}-{task.mark.terms.token[:8]}"
            self._races.start(race, label, {ts: ts.key}, partial(self._exhausted, ts))

    def _exhausted(self, ts: TaskState, heat: Heat) -> None:
        self._races.stop(heat)
        rounds = self.open.setdefault(ts, [])
        rounds.append(heat.failure)
        if len(rounds) - rounds.count(None) >= MAX_ERRORS or len(rounds) >= MAX_ROUNDS:
            lost = RuntimeError(f"{ts.key} lost too many of its blocks in each of {len(rounds)} attempts")
            self._fail(ts, heat.failure or failure_from(lost))

    def _fail(self, ts: TaskState, failure: Failure) -> None:
        del self.open[ts]
        if ts.state == "no-worker":
            self._c.adapter.fail_held(ts, failure)
