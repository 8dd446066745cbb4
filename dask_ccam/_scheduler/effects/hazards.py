"""Gather what is known of each task for the policy on effects."""

from __future__ import annotations

import weakref
from collections.abc import Hashable

from distributed.scheduler import TaskState

from dask_ccam._compat.annotations import ANNOTATION
from dask_ccam._effects.identity import Identity, classify
from dask_ccam._protocol.messages import EVIDENCE, AskBefore, Effect
from dask_ccam._scheduler.effects import policy
from dask_ccam._scheduler.effects.policy import Hazard
from dask_ccam._scheduler.tasks import Siblings, TaskRecord, TrackedTasks

_NO_RECIPE = Hazard(
    "fixed", "it was scattered, so nothing can compute it again", "keep it with dask_ccam.persist"
)
_ACTOR = Hazard("fixed", "it is an actor, or calls one")


class Hazards:
    """Says why a task must not run twice. Evidence lasts as long as the records of its tasks do."""

    def __init__(self, tasks: TrackedTasks) -> None:
        self._tasks = tasks
        self._siblings = weakref.WeakValueDictionary[Hashable, Siblings]()

    def _known(self, ts: TaskState, record: TaskRecord) -> tuple[Identity, Siblings]:
        if record.identity is None or record.siblings is None:
            record.identity = classify(ts.run_spec)
            kind = ts.group.name, record.identity.functions
            record.siblings = self._siblings.get(kind) or self._siblings.setdefault(kind, Siblings())
            self.finished(ts, record)  # it may have, before anyone asked about it
        return record.identity, record.siblings

    def finished(self, ts: TaskState, record: TaskRecord) -> None:
        """Learn from the evidence that came with the task's result, if its worker took any."""
        if record.siblings and ts.metadata and EVIDENCE in ts.metadata:
            record.siblings.finished += 1
            record.siblings.saw(ts.metadata[EVIDENCE])

    def inherit(self, ts: TaskState, source: TaskState) -> None:
        """The result of `source`, a second copy, has been adopted for `ts`."""
        if (
            not ts.metadata
            and source.metadata
            and source.run_spec is ts.run_spec
            and EVIDENCE in source.metadata
        ):
            ts.metadata = {EVIDENCE: source.metadata[EVIDENCE]}
            self.finished(ts, self._tasks.record(ts))

    def saw(self, ts: TaskState, effect: Effect) -> None:
        self._known(ts, self._tasks.record(ts))[1].saw(effect)

    def of(self, ts: TaskState) -> Hazard | None:
        if ts.run_spec is None or ts.has_lost_dependencies:
            return _NO_RECIPE
        if ts.actor or any(dep.actor for dep in ts.dependencies):
            return _ACTOR
        if ts.annotations and not ts.annotations.get(ANNOTATION, True):
            return policy.EXEMPT
        if ts.processing_on and ts in ts.processing_on.long_running:
            return policy.SECEDED
        record = self._tasks.record(ts)
        # A second copy may be moved at will, since it is refused every effect.
        return None if record.side else policy.hazard(*self._known(ts, record))

    def repeatable(self, ts: TaskState) -> bool:
        return self.of(ts) is None

    def ask_before(self, ts: TaskState, record: TaskRecord) -> AskBefore | None:
        found = self.of(ts)
        return policy.ask_before(self._known(ts, record)[0], found)
