"""Tasks that the plugin runs beside the user's graph.

No user task depends on one, so its failure harms nobody. Its result can enter the user's graph in one
way only, adoption: its worker files the value under the user's key too, and the scheduler marks that
key as finished.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

from dask.typing import Key
from distributed.scheduler import TaskState, WorkerState

from dask_ccam._clock import new_id
from dask_ccam._compat.scheduler import UNFINISHED, SchedulerAdapter
from dask_ccam._compat.task_spec import GraphNode, Task, TaskRef
from dask_ccam._scheduler.accounts import JobAccount
from dask_ccam._scheduler.boundary import Defer
from dask_ccam._scheduler.tasks import OnDone, SideTask, TaskRecord, TrackedTasks


def _never_runs(_: object) -> None: ...


class SideTasks:
    """Submits and releases the plugin's own tasks, and tells their owners how they ended."""

    def __init__(self, adapter: SchedulerAdapter, tasks: TrackedTasks, defer: Defer) -> None:
        self.scheduler = adapter.scheduler
        self._tasks = tasks
        self._adapter = adapter
        self._defer = defer
        self._salt = new_id()[:24]
        self._serial = itertools.count()

    def new_name(self) -> str:
        """A token for keys. It is never used twice, so no worker mistakes a new task for an old one."""
        return f"{next(self._serial):08x}{self._salt}"

    def _side(self, key: Key) -> SideTask | None:
        return self._tasks.side(self.scheduler.tasks.get(key))

    def submit(
        self,
        tasks: Mapping[Key, GraphNode],
        wanted: Iterable[Key],
        *,
        on_done: OnDone | None = None,
        like: Key | None = None,
        homes: Mapping[Key, str] = MappingProxyType({}),
        adopt_as: Key | None = None,
        parts: Sequence[Key] = (),
        identical: bool = False,
        pin: bool = False,
        for_user: bool = False,
        repeats: Key | None = None,
        prepare: Callable[[TaskState], None] | None = None,
        job: JobAccount | None = None,
    ) -> None:
        """Run `tasks`, and keep the `wanted` ones until they are released.

        They take their priority and restrictions from `like`. `prepare` sees each before it starts.
        Unless they have a `job`, they count for that of the result which they are for, or which they read.
        """
        wanted = list(wanted)
        known = self.scheduler.tasks
        outside = {dep for spec in tasks.values() for dep in spec.dependencies if dep not in tasks}
        if any(dep not in known or known[dep].state == "erred" for dep in outside) or any(
            home not in self.scheduler.workers for home in homes.values()
        ):
            for key in wanted:
                self._defer(partial(self._report, key, SideTask(on_done=on_done), False))
            return
        subjects = (known.get(key) for key in (like, adopt_as, *outside) if key is not None)
        job = job or next(filter(None, map(self._tasks.job_awaiting, subjects)), None)
        for ts in self._adapter.add_tasks(tasks, known.get(like) if like else None, homes):
            record = self._tasks.follow(ts)
            record.side = SideTask(
                home=homes.get(ts.key),
                identical=identical,
                pin=pin,
                for_user=for_user,
                repeats=repeats,
                job=job,
            )
            if like in known:
                record.submission = self._tasks.record(known[like]).submission
            if prepare:
                prepare(ts)
        for key in wanted:
            side = self._side(key)
            assert side
            side.wanted, side.on_done, side.adopt_as, side.parts = True, on_done, adopt_as, parts
        self._adapter.want(wanted)
        self._adapter.forget(tasks)

    def pin(self, key: Key, for_user: bool = False, reads: bool = False) -> Key:
        """Keep a result in memory until the key returned is released.

        A task that waits for it does that without getting in the way of `Future.cancel`.
        """
        pin = f"ccam-keep-{self.new_name()}"
        self.submit({pin: Task(pin, _never_runs, TaskRef(key))}, [pin], pin=True, for_user=for_user)
        if side := self._side(pin):
            side.reads = reads
        return pin

    def release(self, keys: Iterable[Key]) -> None:
        wanted = {key: side for key in keys if (side := self._side(key)) and side.wanted}
        keys = list(wanted)
        for side in wanted.values():
            side.wanted, side.on_done = False, None
        collateral = self._erred_only_for_us(keys)
        if keys:
            self._adapter.unwant(keys)
        # Left as erred, they would fail the next graph that uses a descendant which is safe in memory.
        for ts in collateral:
            if ts.state == "erred" and all(dependent.state != "erred" for dependent in ts.dependents):
                self._adapter.redo([ts])

    def release_all(self) -> None:
        self.release([ts.key for ts, record in self._tasks.records.items() if record.side])

    def _erred_only_for_us(self, keys: list[Key]) -> list[TaskState]:
        """The user's tasks that failed while being recomputed for these, descendants first."""
        found: dict[TaskState, None] = {}
        pending = [self.scheduler.tasks[key] for key in keys]
        while pending:
            ts = pending.pop()
            if ts.state == "erred" and (self._tasks.side(ts) or not ts.who_wants):
                found.pop(ts, None)
                found[ts] = None
                pending.extend(ts.dependencies)
        return [ts for ts in found if not self._tasks.side(ts)]

    def wanted_by_user(self, ts: TaskState) -> bool:
        """Whether `ts` is still to be computed, or is stranded and will be read."""
        if ts.state in UNFINISHED:
            return True
        if ts.state != "memory" or self._adapter.available(ts):
            return False
        return bool(ts.who_wants) or any(map(self.reads, ts.waiters or ()))

    def sole_readers(self, ts: TaskState) -> set[TaskState]:
        """The side tasks that wait for an unfinished task of the user's. Empty if the user needs it too."""
        found: set[TaskState] = set()
        seen, pending = {ts}, [ts]
        while pending:
            if (task := pending.pop()).who_wants:
                return set()
            # Not `waiters`, which just after a worker's death lacks those that are about to wait again.
            for dependent in task.dependents:
                if dependent.state in UNFINISHED and dependent not in seen:
                    seen.add(dependent)
                    (found.add if self._tasks.side(dependent) else pending.append)(dependent)
        return set() if any(side and side.for_user for side in map(self._tasks.side, found)) else found

    def is_pin(self, ts: TaskState) -> bool:
        return bool((side := self._tasks.side(ts)) and side.pin)

    def reads(self, ts: TaskState) -> bool:
        """Whether the task needs its inputs from workers in good standing."""
        return (side := self._tasks.side(ts)) is None or side.reads

    def was_refused(self, key: Key) -> bool:
        """Whether the task ended in an `InaccurateDecode`, which is no error."""
        return bool((side := self._side(key)) and "refused" in (side.findings or {}))

    def transition(self, key: Key, record: TaskRecord, start: str, finish: str) -> None:
        if not ((side := record.side) and side.on_done):
            return
        if (
            finish in ("erred", "forgotten")
            or "refused" in (side.findings or {})
            or (start == "memory" and side.home)
        ):
            self._defer(partial(self._report, key, side, False))
        elif finish == "memory" and side.adopt_as is None:
            self._defer(partial(self._report, key, side, True))

    def _report(self, key: Key, side: SideTask, ok: bool) -> None:
        if on_done := side.on_done:
            if not ok:
                side.on_done = None
            on_done(key, ok)

    def adopted(self, ws: WorkerState, source: Key, key: Key, stored: Mapping[str, Any] | None) -> bool:
        """Handle a worker's word that it has filed `source` under `key`, or (no `stored`) could not."""
        side, ts = self._side(source), self.scheduler.tasks.get(key)
        accepted = False
        if (
            stored
            and side
            and side.wanted
            and ts
            and (self.wanted_by_user(ts) or (side.identical and ts.who_has))
        ):
            stale = set() if side.identical else set(ts.who_has or ()) - {ws}
            self._adapter.adopt(ts, ws, stored)
            for holder in stale:
                self._adapter.drop_replica(ts, holder)
            accepted = True
        elif stored:
            self._adapter.decline(key, ws)
        if side:
            self._defer(partial(self._report, source, side, accepted))
        return accepted

    def worker_removed(self, address: str) -> None:
        """Whatever needed a task that could run only there is lost."""
        pending = [
            ts for ts, record in self._tasks.records.items() if record.side and record.side.home == address
        ]
        seen = set(pending)
        while pending:
            ts = pending.pop()
            if ts.state == "memory" or (side := self._tasks.side(ts)) is None:
                continue
            self._defer(partial(self._report, ts.key, side, False))
            pending.extend(ts.dependents - seen)
            seen |= ts.dependents
