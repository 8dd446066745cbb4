"""The scheduler's private state, as far as resident data needs it.

Resident blocks are ordinary keys, so Dask accounts for them, spills them and saves them from a retiring
worker. Like scattered data, they have no lineage.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from time import time
from typing import TYPE_CHECKING, Any

from dask.typing import Key
from distributed.core import Status

from dask_ccam._compat.task_spec import GraphNode
from dask_ccam._protocol.marks import MarkedTask, find_marked
from dask_ccam._resident.scheduler.layout import Workers
from dask_ccam._resident.spec import PLACEHOLDER
from dask_ccam._scheduler.health.profiles import Profiles

if TYPE_CHECKING:
    from distributed import Scheduler

_UNFINISHED = ("waiting", "queued", "no-worker", "processing")


class Store:
    def __init__(self, scheduler: Scheduler, profiles: Profiles) -> None:
        self._scheduler = scheduler
        self._profiles = profiles

    def workers(self) -> Workers:
        statuses = {address: ws.status for address, ws in self._scheduler.workers.items()}
        states = {w: self._profiles.state(w) for w, status in statuses.items() if status == Status.running}
        return Workers(
            frozenset(w for w, status in statuses.items() if status in (Status.running, Status.paused)),
            frozenset(w for w, state in states.items() if state != "unresponsive"),
            frozenset(w for w, state in states.items() if state == "healthy"),
        )

    def has(self, key: Key) -> bool:
        return key in self._scheduler.tasks

    def holders(self, key: Key) -> list[str]:
        ts = self._scheduler.tasks.get(key)
        return [ws.address for ws in ts.who_has or ()] if ts else []

    def nbytes(self, key: Key) -> int:
        ts = self._scheduler.tasks.get(key)
        return max(0, ts.nbytes) if ts else 0

    def is_wanted(self, key: Key) -> bool:
        return bool((ts := self._scheduler.tasks.get(key)) and ts.who_wants)

    def is_unfinished(self, key: Key) -> bool:
        return (ts := self._scheduler.tasks.get(key)) is not None and ts.state in _UNFINISHED

    def error(self, key: Key) -> dict[str, Any] | None:
        """What a failed task raised, as `distributed.core.clean_exception` takes it."""
        ts = self._scheduler.tasks.get(key)
        if ts is None or ts.state != "erred":
            return None
        blamed = ts.exception_blame or ts
        return {"exception": blamed.exception, "traceback": blamed.traceback}

    def unfinished_gates(self) -> Iterator[MarkedTask]:
        for ts in self._scheduler.tasks.values():
            if (
                ts.state in _UNFINISHED
                and (task := find_marked(ts.run_spec))
                and task.mark.role == PLACEHOLDER
            ):
                yield task

    def hold(self, owner: str, keys: Collection[Key]) -> None:
        self._scheduler.client_desires_keys(keys=keys, client=owner)

    def release(self, owner: str, keys: Collection[Key]) -> None:
        if keys and owner in self._scheduler.clients:
            self._scheduler.client_releases_keys(list(keys), owner, _stimulus("release"))

    def release_all(self, owner: str) -> None:
        if client := self._scheduler.clients.get(owner):
            self.release(owner, [ts.key for ts in client.wants_what])
            del self._scheduler.clients[owner]

    def cut_lineage(self, keys: Iterable[Key]) -> None:
        """Make results stand alone, so that whatever they were computed from can be forgotten."""
        inputs = set()
        for key in keys:
            ts = self._scheduler.tasks[key]
            ts.run_spec = ts.worker_restrictions = None
            for dependency in ts.dependencies:
                dependency.dependents.discard(ts)
            inputs |= ts.dependencies
            ts.dependencies = set()
        unneeded: dict[Key, Any] = {
            ts.key: "forgotten" for ts in inputs if not (ts.dependents or ts.who_wants)
        }
        self._scheduler.transitions(unneeded, _stimulus("cut"))

    def lineage(self, keys: Iterable[Key]) -> dict[Key, GraphNode]:
        """The tasks behind these keys. Holding them keeps no result in any worker's memory."""
        stack = [self._scheduler.tasks[key] for key in keys]
        seen = set(stack)
        while stack:
            unseen = stack.pop().dependencies - seen
            seen |= unseen
            stack.extend(unseen)
        return {ts.key: ts.run_spec for ts in seen if ts.run_spec is not None}

    def revive(self, keys: Iterable[Key], lineage: Mapping[Key, GraphNode]) -> dict[Key, GraphNode] | None:
        """The tasks that the scheduler lacks to compute these keys, or None if it cannot be done."""
        stack, tasks = list(keys), {}
        while stack:
            key = stack.pop()
            if ts := self._scheduler.tasks.get(key):
                if ts.state != "memory" and (ts.run_spec is None or ts.has_lost_dependencies):
                    return None
            elif key not in lineage:
                return None
            elif key not in tasks:
                tasks[key] = lineage[key]
                stack.extend(tasks[key].dependencies)
        return tasks


def _stimulus(what: str) -> str:
    return f"ccam-resident-{what}-{time()}"
