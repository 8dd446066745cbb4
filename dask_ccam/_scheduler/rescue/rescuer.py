"""Get the work that a straggler holds up done elsewhere.

A task that has not started is moved. One that may be running, and a result that only the straggler
holds, get a second copy beside the first; whichever is ready first counts. So a false alarm loses
nothing but the copy's work.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from distributed.scheduler import TaskState, WorkerState

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._scheduler.effects.permits import Permits
from dask_ccam._scheduler.effects.policy import SHUFFLE, Hazard
from dask_ccam._scheduler.part import Part
from dask_ccam._scheduler.placement.placer import Placer
from dask_ccam._scheduler.race.races import RACE, Races
from dask_ccam._scheduler.rescue import policy
from dask_ccam._scheduler.rescue.copies import RESTRICTED, Copies
from dask_ccam._scheduler.rescue.waits import Waits
from dask_ccam._scheduler.tasks import mark_of


@dataclass(eq=False)
class Rescuer(Part):
    """Reviews what each sidelined worker holds up, and moves or copies it."""

    permits: Permits
    waits: Waits
    races: Races
    placer: Placer
    copies: Copies

    def __post_init__(self) -> None:
        self._weighed: set[TaskState] = set()  # stranded results that the last review left to be fetched

    def clear(self) -> None:
        self.copies.clear()
        self._weighed.clear()
        self.waits.clear()

    def review(self, gathered: Collection[TaskState]) -> None:
        now = monotonic()
        for ts in list(self.copies.running):
            self.copies.reconsider(ts)
        threads = sum(ws.nthreads for ws in self.scheduler.running - self.adapter.sidelined)
        self._weighed.clear()
        self.waits.begin_review()
        for ws in self.adapter.sidelined:
            if ws.address in self.profiles.workers:
                self._relieve(ws, now, gathered, max(1, threads))
                self._note_bound_tasks(ws)
        self._copy_withdrawn()

    def awaits_input(self, ts: TaskState) -> bool:
        """Whether a ready task is best placed later, once it is known where a stranded input turns up."""
        return bool(self.adapter.sidelined) and any(
            not self.adapter.available(dep) and (dep in self.copies.running or dep not in self._weighed)
            for dep in ts.dependencies
        )

    def redo(self, ts: TaskState) -> float | Hazard:
        """The seconds that it takes to have the task's result elsewhere, or why that must not be done."""
        record = self.tasks.record(ts)
        return 0.0 if record.receipt else self.costs.redo([ts], started=not record.awaits_permit)

    def _held_up(self, ws: WorkerState, gathered: Collection[TaskState]) -> Iterator[TaskState]:
        active, to_save = self.tasks.active, {ts for e in self.extensions for ts in e.to_save(ws)}
        since = self.profiles.workers[ws.address].since
        lasting = monotonic() - since > tuning.HICCUP
        for ts in ws.processing:
            if record := active.get(ts):
                record.hit |= lasting
                record.progress = (since - self.agents.running(ts).get(ts.key, since)) / self.costs.seconds(
                    ts
                )
                if record.rescue:
                    yield ts
        for ts in ws.has_what:
            if self.adapter.available(ts):
                continue
            if ((ts in gathered or ts in to_save) and self.tasks.record(ts).rescue) or any(
                waiter in active
                and active[waiter].rescue
                and waiter.processing_on not in self.adapter.sidelined
                and self.side.reads(waiter)
                for waiter in ts.waiters or ()
            ):
                yield ts

    def _is_ours_to_rescue(self, ts: TaskState, ws: WorkerState, started: bool) -> bool:
        record = self.tasks.record(ts)
        side, race = record.side, record.notes.get(RACE)
        if ts in self.copies.running or (side and side.home):
            return False
        if ts.processing_on is not ws and (self.adapter.available(ts) or not ts.who_has):
            return False  # an earlier rescue in this round has changed it
        if race and (started or side or ts.who_has) and self.races.covers(ts, self.costs.seconds(ts)):
            race.gather()
            return False
        return not (side and side.adopt_as and ts.who_has)

    def _outlook(self, ts: TaskState, ws: WorkerState, now: float) -> tuple[float, float | None]:
        """The seconds lost to the straggler so far, and those that it still needs if it is not silent."""
        profile = self.profiles.workers[ws.address]
        waited = now - profile.since
        if profile.state == "unresponsive":
            return waited, None
        if ts.who_has:
            fetching = tuning.ROUND_TRIP / profile.vigour + self.costs.fetch_seconds(ts)
            return waited if self.copies.tried(ts).evacuated else 0.0, fetching
        elapsed = now - self.agents.states[ws.address].running.get(ts.key, now)
        computing = policy.remaining_time(self.costs.seconds(ts), elapsed, waited, profile.speed)
        return waited, computing + self.costs.delivery_seconds(mark_of(ts), ws)

    def _relieve(self, ws: WorkerState, now: float, gathered: Collection[TaskState], threads: int) -> None:
        profile, running = self.profiles.workers[ws.address], self.agents.states[ws.address].running
        silent = profile.state == "unresponsive"
        idle = len(self.placer.idle_workers())
        held_up = sorted(self._held_up(ws, gathered), key=lambda ts: ts.priority or ())
        # A silent worker may have begun its next tasks since its last pulse.
        unseen = [ts for ts in held_up if ts.processing_on is ws][: ws.nthreads if silent else 0]
        committed = sum(
            self.costs.seconds(ts) for ts, copy in self.copies.running.items() if copy.straggler == ws.address
        )
        if not silent:
            self._weighed.update(held_up)
        for ts in held_up:
            record = self.tasks.record(ts)
            started = not record.awaits_permit and (ts.key in running or ts in unseen)
            if any(e.rescue(ts) for e in self.extensions) or not self._is_ours_to_rescue(ts, ws, started):
                continue
            redo = self.redo(ts) if self.copies.has_elsewhere(ts, ws) else RESTRICTED
            if isinstance(redo, Hazard):
                self._leave(ts, ws, redo, silent)
                continue
            # A task that awaits its permit gets no copy, so a move is its only way out.
            hurried = not silent or bool(record.adopt_as) or record.awaits_permit
            movable = ts.processing_on is ws and (record.side or not started)
            if movable and (self.move_when_due(ts, ws, hurried) or record.awaits_permit):
                continue
            if (silent or not self.copies.tried(ts).copies) and policy.worth_rescuing(
                *self._outlook(ts, ws, now), redo + committed / threads, idle > 0
            ):
                self.copies.tried(ts).copies += not silent and not ts.who_has
                self.copies.start(ts, ws)
                committed += self.costs.seconds(ts)
                idle -= 1
            elif ts.who_has and not silent:
                self._evacuate(ts)

    def _note_bound_tasks(self, ws: WorkerState) -> None:
        """Those that only a paused worker may run wait on the scheduler."""
        for ts in () if ws in self.scheduler.running else self.scheduler.unrunnable:
            if ts.worker_restrictions == {ws.address} and ts in self.tasks.active and not self.tasks.side(ts):
                self.waits.add(ts, ws, SHUFFLE if self.hazards.of(ts) is SHUFFLE else RESTRICTED)

    def _leave(self, ts: TaskState, ws: WorkerState, hazard: Hazard, silent: bool) -> None:
        self._weighed.add(ts)
        if not self.tasks.side(ts):
            self.waits.add(ts, ws, hazard)
        if ts.who_has and not silent:
            self._evacuate(ts)

    def _evacuate(self, ts: TaskState) -> None:
        """Start fetching a slow worker's result now, so that it is there when its readers are ready."""
        if not (tried := self.copies.tried(ts)).evacuated and not ts.actor:
            tried.evacuated = True
            if all(waiter.processing_on in (None, *self.adapter.sidelined) for waiter in ts.waiters or ()):
                self.adapter.copy_to(
                    min(self.scheduler.running - self.adapter.sidelined, key=lambda ws: ws.nbytes), ts
                )

    def move_when_due(self, ts: TaskState, ws: WorkerState, hurried: bool) -> bool:
        """Have a task that may start elsewhere placed anew, unless its worker is owed more patience."""
        record = self.tasks.record(ts)
        without_effects = record.attempt and record.attempt.state in ("asking", "confined")
        if not (without_effects or self.hazards.is_harmless(ts)):
            # Only its worker can say that it has not started.
            return self.profiles.answers(ws.address) and self.placer.ask_to_move(ts)
        lost = monotonic() - self.profiles.workers[ws.address].since
        if lost < policy.wait_before_move(self.copies.tried(ts).moves, hurried):
            return False
        self.copies.tried(ts).moves += 1
        self.adapter.redo([ts])
        if not record.side or RACE in record.notes:
            self.job_of(ts).count("moved_tasks")
            self.copies.count(ts, ws.address, f"moved {ts.key} to another worker")
        return True

    def _copy_withdrawn(self) -> None:
        """A shuffle's restart has taken these tasks from their workers, which may still be running them."""
        for key, earlier in list(self.permits.earlier.items()):
            ts, ws = self.scheduler.tasks.get(key), self.scheduler.workers.get(earlier.attempt.worker)
            if ts in self.tasks.active and ws in self.adapter.sidelined and self.permits.must_wait(ts):
                if hazard := self.hazards.of(ts):
                    self.waits.add(ts, ws, hazard)
                else:
                    self.copies.start(ts, ws)
