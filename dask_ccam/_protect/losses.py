"""What the end of a worker would cost that nothing can make good."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from distributed.scheduler import TaskState, WorkerState

from dask_ccam._protocol.messages import EVIDENCE
from dask_ccam._scheduler.costs import Costs
from dask_ccam._scheduler.effects.hazards import Hazards
from dask_ccam._scheduler.effects.policy import EXEMPT, SECEDED, Hazard
from dask_ccam._scheduler.extension import Extension
from dask_ccam._scheduler.tasks import TrackedTasks


@dataclass(eq=False)
class Losses:
    """Says why a worker must be kept alive."""

    tasks: TrackedTasks
    hazards: Hazards
    costs: Costs
    extensions: Sequence[Extension]

    def obstacle(self, ws: WorkerState, gone: Collection[WorkerState]) -> str:
        """Empty if `ws` may be ended, were the workers that are `gone` never to come back."""
        if ws.actors:
            return "its worker holds an actor"
        for ts in ws.processing:
            if ts.actor or (ts in self.tasks.active and self.hazards.of(ts) in (EXEMPT, SECEDED)):
                return f"its worker has {ts.key}, which must not run again"
        for ts in self.only_on(ws, gone):
            record = self.tasks.records.get(ts)
            verdicts = [v for e in self.extensions if (v := e.survives(ts, gone)) is not None]
            resident = record and record.side and record.side.home
            if not (
                all(verdicts) if verdicts else ts.run_spec and not (ts.has_lost_dependencies or resident)
            ):
                return f"its worker holds the only copy of {ts.key}, which cannot be computed again"
            if not (verdicts or (record and record.receipt)) and self.repeats_effects(ts):
                return f"its worker holds the only copy of {ts.key}, whose effects would be repeated"
        return ""

    def repeats_effects(self, ts: TaskState) -> bool:
        record = self.tasks.records.get(ts)
        if record is None:
            return False
        if self.hazards.of(ts) is EXEMPT:
            return True
        if not (record.follows_effects or (ts.metadata or {}).get(EVIDENCE)):
            return False
        redo = self.costs.redo([ts], through_shuffles=True)
        return isinstance(redo, Hazard)

    @staticmethod
    def only_on(ws: WorkerState, gone: Collection[WorkerState]) -> Iterator[TaskState]:
        return (ts for ts in ws.has_what if all(holder in gone for holder in ts.who_has or ()))
