"""Get the work that a straggler holds up done elsewhere.

A task that has not started is moved. One that may be running, and a result that only the straggler
holds, get a second copy beside the first; whichever is ready first counts. So a false alarm loses
nothing but the copy's work.
"""

from __future__ import annotations

import pickle
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from dask.typing import Key
from distributed.scheduler import TaskState, WorkerState

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._compat.scheduler import has_run
from dask_ccam._compat.task_spec import Task
from dask_ccam._scheduler.effects.permits import Permits
from dask_ccam._scheduler.effects.policy import SHUFFLE, Hazard
from dask_ccam._scheduler.part import Part
from dask_ccam._scheduler.placement.placer import Placer
from dask_ccam._scheduler.race.races import RACE
from dask_ccam._scheduler.rescue import policy
from dask_ccam._scheduler.rescue.overdue import OverdueTasks
from dask_ccam._scheduler.rescue.versions import DIFFERENT, Versions
from dask_ccam._scheduler.rescue.waits import Waits
from dask_ccam._scheduler.tasks import Note, mark_of

_RESTRICTED = Hazard("fixed", "no other worker may run it")


@dataclass(slots=True)
class SecondCopy:
    """The side task that stands in for a task which a straggler holds up."""

    key: Key
    straggler: str
    overdue: bool
    reproducible: bool
    accepted: bool = False  # its result is being filed


@dataclass(slots=True)
class Tried:
    """What has been done for one task so far."""

    moves: int = 0
    copies: int = 0  # made while its worker was not silent
    evacuated: bool = False


_TRIED = Note[Tried]()


@dataclass(eq=False)
class Rescuer(Part):
    """Reviews what each sidelined worker holds up, and moves or copies it."""

    permits: Permits
    versions: Versions
    waits: Waits
    placer: Placer
    overdue: OverdueTasks

    def __post_init__(self) -> None:
        self.copies: dict[TaskState, SecondCopy] = {}
        self._weighed: set[TaskState] = set()  # stranded results that the last review left to be fetched

    def clear(self) -> None:
        for ts in list(self.copies):
            self._cancel(ts)
        self._weighed.clear()
        self.waits.clear()

    def review(self, gathered: Collection[TaskState]) -> None:
        now = monotonic()
        for ts in list(self.copies):
            self.reconsider(ts)
        threads = sum(ws.nthreads for ws in self.scheduler.running - self.adapter.sidelined)
        self._weighed.clear()
        self.waits.begin_review()
        for ws in self.adapter.sidelined:
            if ws.address in self.profiles.workers:
                self._relieve(ws, now, gathered, max(1, threads))
        self._copy_withdrawn()
        self._copy_overdue(now)

    def _tried(self, ts: TaskState) -> Tried:
        return self.tasks.record(ts).notes.setdefault(_TRIED, Tried())

    def awaits_input(self, ts: TaskState) -> bool:
        """Whether a ready task is best placed later, once it is known where a stranded input turns up."""
        return bool(self.adapter.sidelined) and any(
            not self.adapter.available(dep) and (dep in self.copies or dep not in self._weighed)
            for dep in ts.dependencies
        )

    def reconsider(self, ts: TaskState) -> None:
        """Cancel a second copy that is no longer needed, or has not begun when its straggler is back."""
        copy = self.copies.get(ts)
        if copy is None:
            return
        task = self.scheduler.tasks.get(copy.key)
        begun = copy.accepted or (task and (task.state == "memory" or task.key in self.agents.running(task)))
        suspect = self.scheduler.workers.get(copy.straggler) in self.adapter.sidelined
        stranded = task is not None and self.adapter.stranded(task)  # its worker stopped before filing it
        side = self.tasks.side(task)
        unsafe = not (side and side.identical) and self.hazards.of(ts) not in (None, SHUFFLE)
        if stranded or unsafe or not self.side.wanted_by_user(ts) or not (begun or suspect or copy.overdue):
            self._cancel(ts)

    def _cancel(self, ts: TaskState) -> None:
        self.side.release([self.copies.pop(ts).key])
        self._doubt()

    def _doubt(self) -> None:
        """A copy is not to wait for its inputs on the worker that it stands in for."""
        self.adapter.doubted = {copy.straggler for copy in self.copies.values() if copy.overdue}

    def redo(self, ts: TaskState) -> float | Hazard:
        """The seconds that it takes to have the task's result elsewhere, or why that must not be done."""
        record = self.tasks.record(ts)
        return 0.0 if record.receipt else self.costs.redo([ts], started=not record.awaits_permit)

    def has_elsewhere(self, ts: TaskState, straggler: WorkerState) -> bool:
        sidelined = self.adapter.sidelined
        return any(
            ws is not straggler and ws not in sidelined and self.agents.can_run(ws.address, adopting=True)
            for ws in self.adapter.eligible(ts)
        )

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
                and not self.side.is_pin(waiter)
                for waiter in ts.waiters or ()
            ):
                yield ts

    def _is_ours_to_rescue(self, ts: TaskState, ws: WorkerState, started: bool) -> bool:
        record = self.tasks.record(ts)
        side, race = record.side, record.notes.get(RACE)
        if ts in self.copies or (side and side.home):
            return False
        if ts.processing_on is not ws and (self.adapter.available(ts) or not ts.who_has):
            return False  # an earlier rescue in this round has changed it
        if race and (started or side or ts.who_has) and race.covered():
            return False
        return not (side and side.adopt_as and ts.who_has)

    def _outlook(self, ts: TaskState, ws: WorkerState, now: float) -> tuple[float, float | None]:
        """The seconds lost to the straggler so far, and those that it still needs if it is not silent."""
        profile = self.profiles.workers[ws.address]
        waited = now - profile.since
        if profile.state == "unresponsive":
            return waited, None
        if ts.who_has:
            fetching = tuning.ROUND_TRIP / profile.speed + self.costs.fetch_seconds(ts)
            return waited if self._tried(ts).evacuated else 0.0, fetching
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
            self.costs.seconds(ts) for ts, copy in self.copies.items() if copy.straggler == ws.address
        )
        if not silent:
            self._weighed.update(held_up)
        for ts in held_up:
            record = self.tasks.record(ts)
            started = not record.awaits_permit and (ts.key in running or ts in unseen)
            if any(e.rescue(ts) for e in self.extensions) or not self._is_ours_to_rescue(ts, ws, started):
                continue
            redo = self.redo(ts) if self.has_elsewhere(ts, ws) else _RESTRICTED
            if isinstance(redo, Hazard):
                self._leave(ts, ws, redo, silent)
                continue
            # A task that awaits its permit gets no copy, so a move is its only way out.
            hurried = not silent or bool(record.adopt_as) or record.awaits_permit
            movable = ts.processing_on is ws and (record.side or not started)
            if movable and (self.move_when_due(ts, ws, hurried) or record.awaits_permit):
                continue
            if (silent or not self._tried(ts).copies) and policy.worth_rescuing(
                *self._outlook(ts, ws, now), redo + committed / threads, idle > 0
            ):
                self._tried(ts).copies += not silent and not ts.who_has
                self.copy(ts, ws)
                committed += self.costs.seconds(ts)
                idle -= 1
            elif ts.who_has and not silent:
                self._evacuate(ts)

    def _leave(self, ts: TaskState, ws: WorkerState, hazard: Hazard, silent: bool) -> None:
        self._weighed.add(ts)
        if not self.tasks.side(ts):
            self.waits.add(ts, ws, hazard)
        if ts.who_has and not silent:
            self._evacuate(ts)

    def _evacuate(self, ts: TaskState) -> None:
        """Start fetching a slow worker's result now, so that it is there when its readers are ready."""
        if not (tried := self._tried(ts)).evacuated and not ts.actor:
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
            return self.profiles.state(ws.address) == "slow" and self.placer.ask_to_move(ts)
        lost = monotonic() - self.profiles.workers[ws.address].since
        if lost < policy.wait_before_move(self._tried(ts).moves, hurried):
            return False
        self._tried(ts).moves += 1
        self.adapter.redo([ts])
        if not record.side or RACE in record.notes:
            self.history.totals["moved_tasks"] += 1
            self._count(ws.address, f"moved {ts.key} to another worker")
        return True

    def copy(self, ts: TaskState, ws: WorkerState, overdue: bool = False) -> None:
        """Start a second copy of a task that may be repeated, or that has left a receipt."""
        record = self.tasks.record(ts)
        if ts in self.copies or (record.side and record.side.repeats) or record.adopt_as:
            return
        assert ts.run_spec is not None
        key = f"ccam-rescue-{self.side.new_name()}"
        spec = Task(key, pickle.loads, record.receipt) if record.receipt else ts.run_spec
        self.copies[ts] = SecondCopy(
            key, ws.address, overdue, has_run(ts) and not record.receipt and self.costs.is_reproducible(ts)
        )
        self._doubt()
        self.side.submit(
            {key: spec},
            [key],
            on_done=lambda _, ok: self._copy_done(ts, ok),
            like=ts.key,
            adopt_as=ts.key,
            identical=bool(record.receipt),
            repeats=None if record.receipt or record.side else ts.key,
            prepare=lambda copy: self.adapter.rank_before(
                copy, self.tasks.active.keys() & (ts.waiters or ())
            ),
        )

    def _copy_done(self, ts: TaskState, ok: bool) -> None:
        if not ok and self.side.wanted_by_user(ts):
            self.hazards.spoil(ts, "its second copies failed", final=False)
        if ts in self.copies:
            self._cancel(ts)

    def offer(self, source: Key, digest: int | None) -> bool:
        """Whether a second copy's result may be filed. If so, the first attempt can no longer count."""
        side = self.tasks.side(self.scheduler.tasks.get(source))
        ts = self.scheduler.tasks.get(side.repeats) if side and side.repeats else None
        if ts is None or (copy := self.copies.get(ts)) is None or copy.key != source:
            return False
        # The first attempt may have finished meanwhile, or begun to write.
        if self.side.wanted_by_user(ts) and self.hazards.of(ts) in (None, SHUFFLE):
            self.tasks.record(ts).shown_pure = copy.accepted = True
            if self.versions.allow(ts, digest, copy.reproducible):
                self.permits.give_up(ts.key)
                if ts.processing_on:
                    self.adapter.redo([ts])
                return True
            self.hazards.spoil(ts, DIFFERENT, final=True)
        self._cancel(ts)
        return False

    def is_being_replaced(self, ts: TaskState) -> bool:
        return ts in self.copies and self.copies[ts].accepted

    def overtaken(self, ts: TaskState) -> bool:
        """Whether the task's second copy has finished."""
        copy = self.scheduler.tasks.get(self.copies[ts].key) if ts in self.copies else None
        return self.is_being_replaced(ts) or (copy is not None and copy.state == "memory")

    def credit(self, source: TaskState, target: TaskState) -> None:
        if (copy := self.copies.get(target)) and copy.key == source.key:
            self._count(copy.straggler, f"a second copy of {target.key} finished first")

    def _count(self, straggler: str, message: str) -> None:
        self.history.totals["rescued_tasks"] += 1
        self.history.note(straggler, message)
        if profile := self.profiles.workers.get(straggler):
            profile.rescued_tasks += 1

    def _copy_withdrawn(self) -> None:
        """A shuffle's restart has taken these tasks from their workers, which may still be running them."""
        for key, earlier in list(self.permits.earlier.items()):
            ts, ws = self.scheduler.tasks.get(key), self.scheduler.workers.get(earlier.attempt.worker)
            if ts in self.tasks.active and ws in self.adapter.sidelined and self.permits.must_wait(ts):
                if hazard := self.hazards.of(ts):
                    self.waits.add(ts, ws, hazard)
                else:
                    self.copy(ts, ws)

    def _copy_overdue(self, now: float) -> None:
        """Copy the tasks that take too long on workers that look well."""
        for ts, stuck in self.overdue.find(now):
            ws, race = ts.processing_on, self.tasks.active[ts].notes.get(RACE)
            if (
                ws
                and ts not in self.copies
                and not (race and (race.decoding(ts) or not stuck))
                and any(idle is not ws for idle in self.placer.idle_workers())
                and self.has_elsewhere(ts, ws)
                and not self._tried(ts).copies  # a task that is slow for its data is slow anywhere
                and self.hazards.of(ts) is None
            ):
                self.tasks.active[ts].hit |= stuck
                self._tried(ts).copies += 1
                self.copy(ts, ws, overdue=True)
