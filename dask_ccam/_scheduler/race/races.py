"""All running races, and where their blocks have been placed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from dask.typing import Key
from distributed.scheduler import TaskState, WorkerState

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._protocol.race import Race
from dask_ccam._scheduler.part import Part
from dask_ccam._scheduler.race.policy import seconds_left
from dask_ccam._scheduler.race.running import RunningRace
from dask_ccam._scheduler.tasks import Note, TaskRecord

RACE = Note[RunningRace]()  # that a task works for


@dataclass(eq=False)
class Races(Part):
    """Starts races, reviews each when something has changed for it, and stops it when it owes nothing."""

    def __post_init__(self) -> None:
        self._running: dict[RunningRace, Callable[[RunningRace], None] | None] = {}
        self._stale: set[RunningRace] = set()

    def __iter__(self) -> Iterator[RunningRace]:
        return iter(list(self._running))

    def of(self, ts: TaskState) -> RunningRace | None:
        return self.tasks.peek(ts).notes.get(RACE)

    def start(
        self,
        race: Race,
        label: str,
        members: Mapping[TaskState, Key],
        prepare: Callable[[TaskState], None],
        on_refused: Callable[[], None] = lambda: None,
        on_over: Callable[[RunningRace], None] | None = None,
    ) -> RunningRace:
        """Start a race. `members` are the user's tasks behind each target.

        `prepare` sees each side task before it starts, and `on_refused` hears of each `InaccurateDecode`.
        With `on_over`, the race also stops when no decode is left to try, and that hears of either end.
        Without, it goes on beside the targets' own tasks.
        """

        def enrol(ts: TaskState) -> None:
            self.tasks.record(ts).notes[RACE] = running
            prepare(ts)

        job = self.job_of(self.scheduler.tasks.get(race.targets[0]))
        running: RunningRace = RunningRace(
            self.adapter, self.side, self.agents, job, race, label,
            lambda: self.touch(running), on_refused, enrol,
        )  # fmt: skip
        running.members.update(members)
        self._running[running] = on_over
        self.history.groups.append(running.row)
        for ts in members:
            self.tasks.record(ts).notes[RACE] = running
            if ts.processing_on:
                running.placed(ts, ts.processing_on)
        running.start_blocks()
        self.touch(running)
        return running

    def stop(self, running: RunningRace) -> None:
        if running in self._running:
            del self._running[running]
            for ts in running.members:
                if self.of(ts) is running:
                    self.tasks.records[ts].notes.pop(RACE, None)
            running.stop()
            self.adapter.retry_held(running.members)

    def touch(self, running: RunningRace) -> None:
        if running not in self._stale:
            self._stale.add(running)
            self.defer(lambda: self._review(running))

    def review_all(self) -> None:
        for running in self._running:
            self.touch(running)

    def _review(self, running: RunningRace) -> None:
        self._stale.discard(running)
        if running not in self._running:
            return
        on_over = self._running[running]
        if not running.review() or (running.exhausted and on_over):
            self.stop(running)
            if on_over:
                on_over(running)
        elif running.exhausted:
            self.adapter.retry_held(running.members)

    def transition(self, ts: TaskState, record: TaskRecord) -> None:
        if (running := record.notes[RACE]).members[ts] == ts.key:
            self.touch(running)

    def holds(self, ts: TaskState, record: TaskRecord) -> bool:
        """Whether a ready task of the user's should wait for its block to be decoded."""
        running = record.notes[RACE]
        if running.exhausted or record.side:
            return False
        block = running.members[ts]
        if self.adapter.on_last_life(ts) and block not in running.benched:
            running.benched.add(block)
            self.touch(running)
        return block in running.benched

    def covers(self, ts: TaskState, seconds: float) -> bool:
        """Whether decoding gives the task's block sooner than another remedy, which takes so long."""
        running, limit = self.of(ts), max(seconds, tuning.STALL)
        return running is not None and running.covers(ts, lambda other: self._seconds_left(other) <= limit)

    def _seconds_left(self, ts: TaskState) -> float:
        record = self.tasks.record(ts)
        if (
            not (record.mark and ts.processing_on)
            or (record.side and record.side.home)
            or RACE not in record.notes
        ):
            return 0.0
        # A parity is cancelled when all is well, so only the plain blocks have been timed.
        marks = (self.tasks.peek(other).mark for other in record.notes[RACE].members)
        plain = next((mark for mark in marks if mark and mark.primary), record.mark)
        seconds = self.costs.mark_seconds(replace(record.mark, role=plain.role))
        seconds *= tuning.PARITY_LENGTH if record.side else 1.0
        speed = self.profiles.workers[ts.processing_on.address].speed
        return seconds_left(seconds / speed, monotonic() - self.agents.running(ts)[ts.key])

    def siblings(self, ts: TaskState) -> Counter[WorkerState]:
        """How many other blocks of the task's race each worker has had a part in."""
        running, counts = self.of(ts), Counter[WorkerState]()
        if running is None:
            return counts
        own = running.members[ts]
        for block, seats in running.seats.items():
            if block != own:
                # A copy beside its original covers nothing, so any other worker is better.
                twin = running.originals.get(block, -1) == running.originals.get(own)
                counts.update(dict.fromkeys(seats, len(running.blocks) if twin else 1))
        return counts

    def clear(self) -> None:
        for running in self:
            self.stop(running)
        self._stale.clear()
