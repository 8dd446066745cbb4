"""The scheduler's private state, as far as data that stays on the workers needs it.

Resident blocks are ordinary keys, so Dask accounts for them, spills them and saves them from a retiring
worker. Like scattered data, they have no lineage.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dask.typing import Key
from distributed.scheduler import Scheduler, TaskState

from dask_ccam._clock import new_id
from dask_ccam._compat.patches import Patches
from dask_ccam._compat.scheduler import UNFINISHED, stimulus
from dask_ccam._compat.task_spec import GraphNode

PRIVATE_NAMES = tuple(
    f"distributed.scheduler:{name}"
    for name in (
        "Scheduler._rebalance_find_msgs(keys, workers, ...)",
        "Scheduler.remove_replica(ts, ws)",
        "TaskState.add_dependency(other, ...)",
        "TaskState.has_lost_dependencies",
    )
)

Move = tuple[Key, str, str]  # a key, the worker that has it, and the one that is to have it instead


@dataclass(frozen=True)
class Lineage:
    """How Dask would compute a key again, while that is set aside."""

    run_spec: GraphNode | None
    dependencies: set[TaskState]
    broken: bool  # an input is gone for good
    anchor: TaskState | None  # never needed; it keeps Dask from forgetting the inputs meanwhile


class KeyAdapter:
    """Reads, holds and releases the scheduler's keys, and edits their lineage."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._patches = Patches()

    def hook(
        self,
        last_replica_lost: Callable[[TaskState], None],
        allowed_moves: Callable[[Sequence[Move]], list[Move]],
        restarting: Callable[[], None],
        call: Callable[..., Any],
    ) -> None:
        """`call(func, *args)` runs a hook, and gives None if that fails."""
        s = self.scheduler
        remove_replica, find_moves, restart = s.remove_replica, s._rebalance_find_msgs, s.restart

        # Every loss passes through here, just before Dask chooses between recomputing and forgetting.
        def remove_watched_replica(ts: TaskState, ws: Any) -> None:
            remove_replica(ts, ws)
            if not ts.who_has:
                call(last_replica_lost, ts)

        def find_allowed_moves(*args: Any, **kwargs: Any) -> list[Any]:
            found = {(ts.key, a.address, b.address): (a, b, ts) for a, b, ts in find_moves(*args, **kwargs)}
            allowed = call(allowed_moves, list(found))
            return [found[move] for move in (found if allowed is None else allowed)]

        # Before plugins hear of a restart, Dask goes once through its clients and expects no key to be left.
        @functools.wraps(restart)
        async def restart_announced(*args: Any, **kwargs: Any) -> None:
            call(restarting)
            await restart(*args, **kwargs)

        self._patches.set(s, "restart", restart_announced)
        if "restart" in s.handlers:
            self._patches.put(s.handlers, "restart", restart_announced)
        self._patches.set(s, "remove_replica", remove_watched_replica)
        self._patches.set(s, "_rebalance_find_msgs", find_allowed_moves)

    def unhook(self) -> None:
        self._patches.undo()

    def has(self, key: Key) -> bool:
        return key in self.scheduler.tasks

    def holders(self, key: Key) -> list[str]:
        ts = self.scheduler.tasks.get(key)
        return sorted(ws.address for ws in ts.who_has or ()) if ts else []

    def nbytes(self, key: Key) -> int:
        ts = self.scheduler.tasks.get(key)
        return max(0, ts.nbytes) if ts else 0

    def is_wanted(self, key: Key, but: str = "") -> bool:
        ts = self.scheduler.tasks.get(key)
        return bool(ts and any(client.client_key != but for client in ts.who_wants or ()))

    def error(self, key: Key) -> dict[str, Any] | None:
        """What a failed task raised, as `distributed.core.clean_exception` takes it."""
        ts = self.scheduler.tasks.get(key)
        if ts is None or ts.state != "erred":
            return None
        blamed = ts.exception_blame or ts
        return {"exception": blamed.exception, "traceback": blamed.traceback}

    def shortage(self, key: Key) -> str:
        """The text of the `MemoryError` that a task has failed with, if it has."""
        ts = self.scheduler.tasks.get(key)
        text = (ts and ts.state == "erred" and (ts.exception_blame or ts).exception_text) or ""
        return text[len("MemoryError('") : -2] if text.startswith("MemoryError(") else ""

    def hold(self, owner: str, keys: Collection[Key]) -> None:
        self.scheduler.client_desires_keys(keys=keys, client=owner)

    def release(self, owner: str, keys: Collection[Key]) -> None:
        if keys and owner in self.scheduler.clients:
            self.scheduler.client_releases_keys(list(keys), owner, stimulus("resident-release"))

    def release_all(self, owner: str) -> None:
        if client := self.scheduler.clients.get(owner):
            self.release(owner, [ts.key for ts in client.wants_what])
            del self.scheduler.clients[owner]

    def cut_lineage(self, keys: Iterable[Key]) -> None:
        """Make results stand alone, so that whatever they were computed from can be forgotten."""
        for key in keys:
            ts = self.scheduler.tasks[key]
            ts.worker_restrictions = None
            self.discard_lineage(self.suspend_lineage(ts, None))

    def suspend_lineage(self, ts: TaskState, run_spec: GraphNode | None) -> Lineage:
        """Make a finished key the result of a task with no inputs. No transition follows."""
        anchor = None
        if run_spec is not None and ts.dependencies:
            anchor = self.scheduler.new_task(f"ccam-lineage-{new_id()}", run_spec, "released")
            anchor.priority = ts.priority  # Dask sorts a result's dependents by that
        lineage = Lineage(ts.run_spec, ts.dependencies, ts.has_lost_dependencies, anchor)
        for dependency in ts.dependencies:
            dependency.dependents.discard(ts)
            if anchor:
                anchor.add_dependency(dependency)
        ts.run_spec, ts.dependencies, ts.has_lost_dependencies = run_spec, set(), False
        ts.priority = ts.priority or (0, self.scheduler.generation, 0)  # scattered data has none
        return lineage

    def can_recompute(self, lineage: Lineage) -> bool:
        intact = all(self.is_current(dep) and dep.state != "erred" for dep in lineage.dependencies)
        return lineage.run_spec is not None and intact and not lineage.broken

    def restore_lineage(self, ts: TaskState, lineage: Lineage) -> None:
        """If the task is unfinished, it must be released at once."""
        kept = list(filter(self.is_current, lineage.dependencies))
        ts.run_spec = lineage.run_spec
        ts.has_lost_dependencies = lineage.broken or len(kept) < len(lineage.dependencies)
        for dependency in kept:
            ts.add_dependency(dependency)
        self._forget_anchor(lineage)

    def _forget_anchor(self, lineage: Lineage) -> None:
        if lineage.anchor and self.is_current(lineage.anchor):
            self.scheduler.transitions({lineage.anchor.key: "forgotten"}, stimulus("resident-cut"))

    def discard_lineage(self, lineage: Lineage) -> None:
        self._forget_anchor(lineage)
        inputs = filter(self.is_current, lineage.dependencies)
        unneeded: dict[Key, Any] = {
            ts.key: "forgotten" for ts in inputs if not (ts.dependents or ts.who_wants)
        }
        self.scheduler.transitions(unneeded, stimulus("resident-cut"))

    def resume_lineage(self, ts: TaskState, lineage: Lineage) -> None:
        """End a suspension in any state. An unfinished task starts over, with its own lineage if it can."""
        unfinished, recomputable = ts.state in UNFINISHED, self.can_recompute(lineage)
        if self.is_current(ts) and (recomputable or not unfinished):
            self.restore_lineage(ts, lineage)
        else:
            self.discard_lineage(lineage)
        if self.is_current(ts) and unfinished:
            self.scheduler.transitions({ts.key: "released"}, stimulus_id := stimulus("redo"))
            self.scheduler.stimulus_queue_slots_maybe_opened(stimulus_id=stimulus_id)
        elif self.is_current(ts) and ts.state == "released" and not recomputable:
            self.scheduler.transitions({ts.key: "forgotten"}, stimulus("resident-forget"))

    def is_current(self, ts: TaskState) -> bool:
        """Task states are equal by key, so a forgotten one would pass for its successor."""
        return self.scheduler.tasks.get(ts.key) is ts

    def lineage(self, keys: Iterable[Key]) -> dict[Key, GraphNode]:
        """The tasks behind these keys. Holding them keeps no result in any worker's memory."""
        stack = [self.scheduler.tasks[key] for key in keys]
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
            if ts := self.scheduler.tasks.get(key):
                if ts.state != "memory" and (ts.run_spec is None or ts.has_lost_dependencies):
                    return None
            elif key not in lineage:
                return None
            elif key not in tasks:
                tasks[key] = lineage[key]
                stack.extend(tasks[key].dependencies)
        return tasks
