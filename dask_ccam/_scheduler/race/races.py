"""All running races, and which of them a task belongs to."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from dask.typing import Key
from distributed.scheduler import TaskState, WorkerState

from dask_ccam._protocol.race import Race
from dask_ccam._scheduler.context import Context
from dask_ccam._scheduler.race.running import Heat
from dask_ccam._scheduler.tasks import mark_of


class Races:
    def __init__(self, context: Context) -> None:
        self._c = context
        self._heats: dict[Heat, Callable[[Heat], None]] = {}
        self._of_task: dict[TaskState, Heat] = {}
        self._stale: set[Heat] = set()

    def __iter__(self) -> Iterator[Heat]:
        return iter(list(self._heats))

    def of(self, ts: TaskState) -> Heat | None:
        return self._of_task.get(ts)

    def start(
        self, race: Race, label: str, members: Mapping[TaskState, Key], on_exhausted: Callable[[Heat], None]
    ) -> None:
        """Start a race. `members` are the user's tasks behind each target."""
        heat: Heat = Heat(self._c, race, label, lambda: self.touch(heat))
        heat.members.update(members)
        self._heats[heat] = on_exhausted
        self._of_task.update(dict.fromkeys(members, heat))
        self._c.history.groups.append(heat.row)
        # Each coded task runs just after the plain ones on the same inputs, which can then be freed.
        last_on: dict[int, TaskState] = {}
        for ts in sorted(members, key=lambda ts: ts.priority or ()):
            if ts.processing_on:
                self.placed(ts, ts.processing_on)
            if (mark := mark_of(ts)) and mark.role == "panel":
                last_on[mark.inner] = ts

        def prepare(ts: TaskState) -> None:
            self._of_task[ts] = heat
            if (mark := mark_of(ts)) and getattr(mark, "inner", None) in last_on:
                self._c.adapter.set_rank(ts, last_on[mark.inner])

        heat.start(prepare)
        self.touch(heat)

    def stop(self, heat: Heat) -> None:
        if self._heats.pop(heat, None):
            for ts in heat.members:
                if self._of_task.get(ts) is heat:
                    del self._of_task[ts]
            heat.stop()
            self._c.adapter.retry_held(heat.members)

    def touch(self, heat: Heat) -> None:
        if heat not in self._stale:
            self._stale.add(heat)
            self._c.defer(lambda: self._review(heat))

    def review_all(self) -> None:
        for heat in self._heats:
            self.touch(heat)

    def _review(self, heat: Heat) -> None:
        self._stale.discard(heat)
        if heat not in self._heats:
            return
        if not heat.review():
            self.stop(heat)
        elif heat.exhausted:
            self._heats[heat](heat)

    def transition(self, ts: TaskState) -> None:
        if (heat := self._of_task.get(ts)) and heat.members[ts] == ts.key:
            self.touch(heat)

    def holds(self, ts: TaskState) -> bool:
        """Whether a ready task of the user's should wait for its block to be decoded."""
        heat = self._of_task.get(ts)
        if heat is None or heat.exhausted or ts.key in self._c.side.tasks:
            return False
        block = heat.members[ts]
        # One more death would fail the job with KilledWorker.
        if (
            ts.suspicious
            and ts.suspicious >= self._c.scheduler.allowed_failures
            and block not in heat.benched
        ):
            heat.benched.add(block)
            self.touch(heat)
        return block in heat.benched

    def placed(self, ts: TaskState, ws: WorkerState) -> None:
        if heat := self._of_task.get(ts):
            heat.seats.setdefault(heat.members[ts], set()).add(ws)

    def siblings(self, ts: TaskState) -> Counter[WorkerState]:
        """How many other blocks of the task's group each worker has had a part in."""
        heat = self._of_task.get(ts)
        if heat is None:
            return Counter()
        own, counts = heat.members[ts], Counter[WorkerState]()
        for block, seats in heat.seats.items():
            if block != own:
                # A copy beside its original covers nothing, so any other worker is better.
                twin = heat.originals.get(block, -1) == heat.originals.get(own)
                counts.update(dict.fromkeys(seats, len(heat.blocks) if twin else 1))
        return counts

    def clear(self) -> None:
        for heat in list(self._heats):
            self.stop(heat)
        self._stale.clear()
