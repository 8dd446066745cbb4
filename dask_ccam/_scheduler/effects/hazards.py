"""Gather what is known of each task for the policy on effects."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from distributed.scheduler import TaskState

from dask_ccam import _tuning as tuning
from dask_ccam._compat.annotations import ANNOTATION
from dask_ccam._compat.scheduler import has_run
from dask_ccam._compat.shuffle import barriers_after, is_barrier
from dask_ccam._effects import libraries
from dask_ccam._effects.identity import Identity, classify
from dask_ccam._scheduler.effects import policy
from dask_ccam._scheduler.effects.policy import Hazard
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.tasks import TrackedTasks

_NO_RECIPE = Hazard(
    "fixed", "it was scattered, so nothing can compute it again", "keep it with dask_ccam.persist"
)
_ACTOR = Hazard("fixed", "it is an actor, or calls one")


def _foreign_input(ts: TaskState) -> str:
    """The class of an input whose methods a library's function might call."""
    for typename in {dep.type for dep in ts.dependencies if dep.type}:
        module, _, name = typename.rpartition(".")
        if not libraries.holds_data(module, name):
            return name
    return ""


def sends_shards(ts: TaskState) -> bool:
    return is_barrier(ts) or bool(barriers_after(ts))


class Hazards:
    """Says whether a task may get a second copy, and whether that has to be confined."""

    def __init__(self, tasks: TrackedTasks, extensions: Sequence[Extension]) -> None:
        self._tasks, self._extensions = tasks, extensions

    def identity(self, ts: TaskState) -> Identity:
        record = self._tasks.record(ts)
        if record.identity:
            return record.identity
        identity = classify(ts.run_spec)
        vouched = identity.declared or record.mark or identity.verdict == "shuffle"
        if not (identity.unknown or vouched) and (name := _foreign_input(ts)):
            known = identity.verdict != "pure"
            identity = replace(identity, unknown=name) if known else Identity("unknown", name, name)
        if all(dep.type for dep in ts.dependencies):
            record.identity = identity
        return identity

    def of(self, ts: TaskState) -> Hazard | None:
        """Why the task must get no second copy, not even a confined one."""
        if ts.run_spec is None or ts.has_lost_dependencies:
            return _NO_RECIPE
        if ts.actor or any(dep.actor for dep in ts.dependencies):
            return _ACTOR
        if ts.annotations and not ts.annotations.get(ANNOTATION, True):
            return policy.EXEMPT
        record, ws = self._tasks.record(ts), ts.processing_on
        if ws and ts in ws.long_running and ws.address not in record.avoid:  # or else we had it step aside
            return policy.SECEDED
        if record.side:  # it is confined if it has to be
            return None
        hazard = policy.hazard(self.identity(ts), record.spoiled)
        return None if hazard is policy.SHUFFLE and self.unpacks_again(ts) else hazard

    def function_of(self, ts: TaskState) -> str:
        """The name of a function of the user's that the task calls, if any."""
        identity = self._tasks.peek(ts).identity or classify(ts.run_spec)
        return identity.unknown or identity.name * identity.declared

    def unpacks_again(self, ts: TaskState) -> bool:
        """Whether all that the task does with shuffles is to read outputs that healthy workers have."""
        barriers = filter(is_barrier, ts.dependencies)
        return not sends_shards(ts) and all(any(e.can_unpack(b) for e in self._extensions) for b in barriers)

    def is_unproven(self, ts: TaskState) -> bool:
        """Whether the task calls unknown code that no confined run has shown to be pure."""
        record = self._tasks.record(ts)
        return not (record.side or record.shown_pure) and bool(self.identity(ts).unknown)

    def is_harmless(self, ts: TaskState) -> bool:
        """Whether the task may run again unconfined, even beside its first attempt."""
        return self.of(ts) in (None, policy.SHUFFLE) and not self.is_unproven(ts)

    def is_library(self, ts: TaskState) -> bool:
        return bool(self._tasks.side(ts)) or policy.is_library(self.identity(ts))

    def has_begun(self, ts: TaskState) -> bool:
        """Whether an attempt that was not confined may have started, now or earlier."""
        record = self._tasks.peek(ts)
        return record.has_started or has_run(ts) or (ts.processing_on is not None and not record.attempt)

    def is_doubtful(self, ts: TaskState) -> bool:
        """Whether it has begun code that may change its inputs, or give another result the next time."""
        return self.has_begun(ts) and not self.is_library(ts)

    def has_receipt(self, ts: TaskState) -> bool:
        return bool(self._tasks.peek(ts).receipt)

    def has_differed(self, ts: TaskState) -> bool:
        return bool((version := self._tasks.peek(ts).version) and version.differed)

    def spoil(self, ts: TaskState, reason: str, final: bool) -> None:
        record = self._tasks.record(ts)
        record.failed_copies += 1
        if final or record.failed_copies >= tuning.MAX_ERRORS:
            record.spoiled, record.shown_pure = record.spoiled or reason, False
