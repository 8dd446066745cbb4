"""Deliver a result from any k of n, with a new race whenever the last one cannot."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

from dask.typing import Key
from distributed.scheduler import TaskState

from dask_ccam import _tuning as tuning
from dask_ccam._compat.scheduler import Failure, failure_from
from dask_ccam._protocol.race import Race
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.part import Part
from dask_ccam._scheduler.race.races import Races
from dask_ccam._scheduler.race.running import RunningRace, still_owed

View = TypeVar("View")


class Delivery(ABC, Generic[View]):
    """Some targets that are owed, and how a feature races for them. `View` is what it plans from."""

    max_rounds = 20  # races that give nothing, with those that dying workers ended
    max_errors = tuning.MAX_ERRORS
    patient = False  # without a plan it is asked again, and does not end
    has_fallback = False  # the targets' own tasks run in the end, so giving up fails nothing

    def __init__(self, label: str, members: Mapping[Key, Key]) -> None:
        """`members` has the target that each of the user's tasks works for. A target works for itself."""
        self.label, self.members = label, members
        self.targets = [key for key, target in members.items() if key == target]
        self.rounds: list[Failure | None] = []  # how each race that gave nothing ended
        self.running: RunningRace | None = None

    @abstractmethod
    def plan(self, owed: list[Key], name: str, view: View) -> Race | Exception | None:
        """A race that can succeed, or the error that the targets fail with. None if there is neither."""

    @abstractmethod
    def review(self, running: RunningRace, view: View) -> bool:
        """Keep the race up to date. Returns whether to go on with it, and not to plan another."""

    @abstractmethod
    def refused(self) -> None:
        """The guard has refused one of the race's decodes."""

    def prepare(self, ts: TaskState) -> None:
        """One of the race's side tasks is about to start."""

    @property
    def is_racing(self) -> bool:
        return self.running is not None and not self.running.stopped

    @property
    def failure(self) -> Failure | None:
        """Why no further race is worth trying."""
        errors = [failure for failure in self.rounds if failure]
        if len(errors) < self.max_errors and len(self.rounds) < self.max_rounds:
            return None
        message = f"{self.targets[0]} lost too many of its blocks in each of {len(self.rounds)} attempts"
        return errors[-1] if errors else failure_from(RuntimeError(message))


Owed = TypeVar("Owed", bound=Delivery[Any])


@dataclass(eq=False)
class Deliveries(Part, Extension, ABC, Generic[View, Owed]):
    """Runs one race at a time for each of a feature's deliveries, until nothing is owed or it gives up."""

    races: Races

    def __post_init__(self) -> None:
        # By key: a task may be forgotten and submitted again while its delivery is between two races.
        self.open: dict[Key, Owed] = {}

    @abstractmethod
    def view(self) -> View:
        """The cluster as it is now. One serves all the deliveries of a tick."""

    def ended(self, delivery: Owed) -> None:
        """The delivery is no longer open, for whatever reason."""

    def deliver(self, delivery: Owed) -> None:
        """Open a delivery. Its first race starts after the scheduler's current transitions."""
        self.open[delivery.targets[0]] = delivery
        self.defer(lambda: self._serve(delivery, self.view()))

    def deliver_now(self, delivery: Owed, view: View) -> None:
        """The same, from outside a transition."""
        self.open[delivery.targets[0]] = delivery
        self._serve(delivery, view)

    def is_open(self, delivery: Owed) -> bool:
        return self.open.get(delivery.targets[0]) is delivery

    def tick(self) -> None:
        if self.open:
            view = self.view()
            for delivery in list(self.open.values()):
                self._serve(delivery, view)

    def clear(self) -> None:
        self.open.clear()

    def leftovers(self) -> list[object]:
        return [*self.open]

    def _serve(self, delivery: Owed, view: View) -> None:
        if not self.is_open(delivery):
            return
        if (running := delivery.running) and not running.stopped:
            if delivery.review(running, view):
                return
            # Releasing its blocks would not do: a decode that waits for a frozen one keeps them all.
            self.races.stop(running)
        owed = still_owed(self.side, delivery.targets)
        if not owed or delivery.failure:
            self._end(delivery, delivery.failure)
        elif isinstance(plan := delivery.plan(owed, self.side.new_name(), view), Exception):
            self._end(delivery, failure_from(plan))
        elif plan is not None:
            self._start(delivery, plan)
        elif not delivery.patient:
            self._end(delivery)

    def _start(self, delivery: Owed, race: Race) -> None:
        tasks, targets = self.scheduler.tasks, set(race.targets)
        members = {tasks[key]: to for key, to in delivery.members.items() if to in targets and key in tasks}
        over = partial(self._race_over, delivery)
        delivery.running = self.races.start(
            race, delivery.label, members, delivery.prepare, delivery.refused, over
        )

    def _race_over(self, delivery: Owed, running: RunningRace) -> None:
        if still_owed(self.side, running.targets):
            delivery.rounds.append(running.failure)
        elif self.is_open(delivery):
            self._end(delivery)

    def _end(self, delivery: Owed, failure: Failure | None = None) -> None:
        del self.open[delivery.targets[0]]
        tasks = self.scheduler.tasks
        held = [tasks[key] for key in delivery.members if key in tasks and tasks[key].state == "no-worker"]
        self.ended(delivery)
        if delivery.has_fallback:
            self.adapter.retry_held(held)
        elif failure:
            # Only a held task can be failed. One that is waiting or stranded will be asked for anew.
            for ts in held:
                self.adapter.fail_held(ts, failure)
