"""Get the work that a straggler holds up done elsewhere.

A task that has not started is moved. One that may be running, and a result that only the straggler
holds, get a second copy beside the first; whichever is ready first counts. So a false alarm loses
nothing but the copy's work.
"""

from __future__ import annotations

import pickle
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from dask.typing import Key
from distributed.metrics import monotonic, time
from distributed.scheduler import TaskState, WorkerState

from dask_ccam._compat.task_spec import Task
from dask_ccam._resident.scheduler.placeholders import Gates
from dask_ccam._scheduler.context import Context
from dask_ccam._scheduler.placement.placer import Placer
from dask_ccam._scheduler.purity import repeatable
from dask_ccam._scheduler.race.races import Races
from dask_ccam._scheduler.rescue import policy
from dask_ccam._scheduler.rescue.overdue import overdue_tasks
from dask_ccam._scheduler.tasks import mark_of

MAX_FAILED_COPIES = 2
SLOW_ROUND_TRIP = 0.02  # seconds at full speed that any answer from a worker takes


@dataclass
class Copy:
    key: Key
    straggler: str
    overdue: bool


class Rescuer:
    def __init__(self, context: Context, races: Races, gates: Gates, placer: Placer) -> None:
        self._c = context
        self._races = races
        self._gates = gates
        self._placer = placer
        self.copies: dict[TaskState, Copy] = {}
        # A finished write must not run again, but all that it left in memory is an empty value.
        self.receipts: dict[TaskState, bytes] = {}
        self._moves: Counter[Key] = Counter()
        self._failures: Counter[Key] = Counter()
        self._evacuated: set[Key] = set()
        self._weighed: set[TaskState] = set()  # stranded results that the last review left to be fetched

    def idle(self) -> None:
        """No protected job is running."""
        self._moves.clear()
        self._failures.clear()
        self._evacuated.clear()
        self._weighed.clear()

    def clear(self) -> None:
        for ts in list(self.copies):
            self._cancel(ts)
        self.idle()

    def review(self, gathered: Collection[TaskState]) -> None:
        c, now = self._c, monotonic()
        for ts in list(self.copies):
            self.reconsider(ts)
        threads = sum(ws.nthreads for ws in c.scheduler.running - c.adapter.sidelined)
        self._weighed.clear()
        for ws in c.adapter.sidelined:
            if ws.address in c.profiles.workers:
                self._relieve(ws, now, gathered, max(1, threads))
        self._copy_overdue(now)

    def awaits_input(self, ts: TaskState) -> bool:
        """Whether a ready task is best placed later, once it is known where a stranded input turns up."""
        c = self._c
        return bool(c.adapter.sidelined) and any(
            not c.adapter.available(dep) and (dep in self.copies or dep not in self._weighed)
            for dep in ts.dependencies
        )

    def reconsider(self, ts: TaskState) -> None:
        """Cancel a second copy that is no longer needed, or has not begun when its straggler is back."""
        c, copy = self._c, self.copies.get(ts)
        if copy is None:
            return
        task = c.scheduler.tasks.get(copy.key)
        begun = task is not None and (task.state == "memory" or task.key in c.fleet.running(task))
        suspect = c.scheduler.workers.get(copy.straggler) in c.adapter.sidelined
        stranded = task is not None and c.adapter.stranded(task)  # its worker stopped before filing it
        if stranded or not c.side.wanted_by_user(ts) or not (begun or suspect or copy.overdue):
            self._cancel(ts)

    def _cancel(self, ts: TaskState) -> None:
        self._c.side.release([self.copies.pop(ts).key])
        self._doubt()

    def _doubt(self) -> None:
        """A copy is not to wait for its inputs on the worker that it stands in for."""
        self._c.adapter.doubted = {copy.straggler for copy in self.copies.values() if copy.overdue}

    def _redo_seconds(self, ts: TaskState) -> float | None:
        return 0.0 if ts in self.receipts else self._c.costs.redo_seconds(ts)

    def _has_elsewhere(self, ts: TaskState, straggler: WorkerState) -> bool:
        sidelined = self._c.adapter.sidelined
        return any(ws is not straggler and ws not in sidelined for ws in self._c.adapter.eligible(ts))

    def _held_up(self, ws: WorkerState, gathered: Collection[TaskState]) -> Iterator[TaskState]:
        c = self._c
        charges = c.protection.charges
        since = c.profiles.workers[ws.address].since
        lasting = monotonic() - since > policy.HICCUP
        for ts in ws.processing:
            if charge := charges.get(ts):
                charge.hit |= lasting
                charge.progress = (since - c.fleet.running(ts).get(ts.key, since)) / c.costs.seconds(ts)
                if charge.rescue:
                    yield ts
        for ts in ws.has_what:
            if c.adapter.available(ts):
                continue
            if (ts in gathered and c.protection.downstream.get(ts)) or any(
                waiter in charges
                and charges[waiter].rescue
                and waiter.processing_on not in c.adapter.sidelined
                and not c.side.is_pin(waiter)
                for waiter in ts.waiters or ()
            ):
                yield ts

    def _is_ours_to_rescue(self, ts: TaskState, ws: WorkerState, started: bool) -> bool:
        c = self._c
        side, heat = c.side.tasks.get(ts.key), self._races.of(ts)
        if ts in self.copies or (side and side.home) or not self._has_elsewhere(ts, ws):
            return False
        if ts.processing_on is not ws and (c.adapter.available(ts) or not ts.who_has):
            return False  # an earlier rescue in this round has changed it
        if heat and (started or side or ts.who_has) and heat.covered():
            return False
        return not (side and side.adopt_as and ts.who_has)

    def _outlook(self, ts: TaskState, ws: WorkerState, now: float) -> tuple[float, float | None]:
        """The seconds lost to the straggler so far, and those that it still needs if it is not silent."""
        c, profile = self._c, self._c.profiles.workers[ws.address]
        waited = now - profile.since
        if profile.state == "unresponsive":
            return waited, None
        if ts.who_has:
            fetching = SLOW_ROUND_TRIP / profile.speed + c.costs.fetch_seconds(ts)
            return waited if ts.key in self._evacuated else 0.0, fetching
        elapsed = now - c.fleet.posts[ws.address].running.get(ts.key, now)
        computing = policy.remaining_time(c.costs.seconds(ts), elapsed, waited, profile.speed)
        return waited, computing + c.costs.delivery_seconds(mark_of(ts), ws)

    def _relieve(self, ws: WorkerState, now: float, gathered: Collection[TaskState], threads: int) -> None:
        c = self._c
        profile, running = c.profiles.workers[ws.address], c.fleet.posts[ws.address].running
        silent = profile.state == "unresponsive"
        idle = len(self._placer.idle_workers())
        held_up = sorted(self._held_up(ws, gathered), key=lambda ts: ts.priority or ())
        self._weighed.update(ts for ts in held_up if not silent or self._redo_seconds(ts) is None)
        # A silent worker may have begun its next tasks since its last pulse.
        unseen = [ts for ts in held_up if ts.processing_on is ws][: ws.nthreads if silent else 0]
        committed = sum(
            c.costs.seconds(ts) for ts, copy in self.copies.items() if copy.straggler == ws.address
        )
        for ts in held_up:
            started = ts.key in running or ts in unseen
            if not self._is_ours_to_rescue(ts, ws, started):
                continue
            side, redo = c.side.tasks.get(ts.key), self._redo_seconds(ts)
            hurried = not silent or bool(side and side.adopt_as)
            movable = ts.processing_on is ws and (side or not started)
            if movable and now - profile.since >= policy.wait_before_move(self._moves[ts.key], hurried):
                if redo is not None:
                    self._move(ts, ws)
            elif redo is not None and policy.worth_rescuing(
                *self._outlook(ts, ws, now), redo + committed / threads, idle > 0
            ):
                self._copy(ts, ws)
                committed += c.costs.seconds(ts)
                idle -= 1
            elif ts.who_has and not silent:
                self._evacuate(ts)

    def _evacuate(self, ts: TaskState) -> None:
        """Start fetching a slow worker's result now, so that it is there when its readers are ready."""
        c = self._c
        if ts.key not in self._evacuated and not ts.actor:
            self._evacuated.add(ts.key)
            if all(waiter.processing_on in (None, *c.adapter.sidelined) for waiter in ts.waiters or ()):
                c.adapter.copy_to(
                    min(c.scheduler.running - c.adapter.sidelined, key=lambda ws: ws.nbytes), ts
                )

    def _move(self, ts: TaskState, ws: WorkerState) -> None:
        self._moves[ts.key] += 1
        self._c.adapter.redo([ts])
        if ts.key not in self._c.side.tasks or self._races.of(ts):
            self._count(ws.address, f"moved {ts.key} to another worker")

    def _copy(self, ts: TaskState, ws: WorkerState, overdue: bool = False) -> None:
        c, mark = self._c, mark_of(ts)
        if mark and mark.role == "gate":
            self._gates.request(ts)
            return
        side = c.side.tasks.get(ts.key)
        if self._failures[ts.key] >= MAX_FAILED_COPIES or (side and side.adopt_as):
            return
        assert ts.run_spec is not None
        key = f"ccam-rescue-{c.side.new_name()}"
        spec = Task(key, pickle.loads, self.receipts[ts]) if ts in self.receipts else ts.run_spec
        self.copies[ts] = Copy(key, ws.address, overdue)
        self._doubt()
        c.side.submit(
            {key: spec},
            [key],
            on_done=lambda _, ok: self._copy_done(ts, ok),
            like=ts.key,
            adopt_as=ts.key,
            prepare=lambda copy: c.adapter.rank_before(
                copy, c.protection.charges.keys() & (ts.waiters or ())
            ),
        )

    def _copy_done(self, ts: TaskState, ok: bool) -> None:
        self._failures[ts.key] += not ok and self._c.side.wanted_by_user(ts)
        if ts in self.copies:
            self._cancel(ts)

    def overtaken(self, ts: TaskState) -> bool:
        """Whether the task's second copy has finished."""
        copy = self._c.scheduler.tasks.get(self.copies[ts].key) if ts in self.copies else None
        return copy is not None and copy.state == "memory"

    def credit(self, source: TaskState, target: TaskState) -> None:
        if (copy := self.copies.get(target)) and copy.key == source.key:
            self._count(copy.straggler, f"a second copy of {target.key} finished first")

    def _count(self, straggler: str, message: str) -> None:
        self._c.history.totals["rescued_tasks"] += 1
        self._c.history.note(time(), straggler, message)
        if profile := self._c.profiles.workers.get(straggler):
            profile.rescued_tasks += 1

    def _copy_overdue(self, now: float) -> None:
        """Copy the tasks that take too long on workers that look well."""
        c = self._c
        for ts, stuck in overdue_tasks(c, now):
            ws, heat = ts.processing_on, self._races.of(ts)
            if (
                ws
                and ts not in self.copies
                and not (heat and (heat.decoding(ts) or not stuck))
                and any(idle is not ws for idle in self._placer.idle_workers())
                and self._has_elsewhere(ts, ws)
                and repeatable(ts)
            ):
                c.protection.charges[ts].hit |= stuck
                self._copy(ts, ws, overdue=True)
