"""What the end of a worker would cut short, repeat or lose."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from distributed.scheduler import TaskState, WorkerState

from dask_ccam._scheduler.effects.permits import Permits
from dask_ccam._scheduler.part import Part
from dask_ccam._scheduler.rescue.versions import Versions


@dataclass
class Bill:
    """What stands between a worker and its end."""

    obstacle: str = ""  # that will not go away
    to_prove: list[TaskState] = field(default_factory=list)  # started tasks that call unknown code
    to_save: list[TaskState] = field(default_factory=list)  # results that Dask must not just compute again


@dataclass(eq=False)
class Losses(Part):
    """Looks at all that a worker has started and holds, whichever client it is for."""

    permits: Permits
    versions: Versions

    def _started(self, ws: WorkerState) -> Iterator[TaskState]:
        """As far as the scheduler can know."""
        for ts in ws.processing:
            record = self.tasks.peek(ts)
            if not (record.side or record.awaits_permit or record.is_repeating):
                yield ts
        for key, earlier in self.permits.earlier.items():
            if earlier.attempt.worker == ws.address and (task := self.scheduler.tasks.get(key)):
                yield task

    def writes(self, ws: WorkerState) -> list[TaskState]:
        """The writes of protected jobs that could start over, were their attempts here known to be dead."""
        return [
            ts
            for ts in self._started(ws)
            if (record := self.tasks.active.get(ts))
            and record.submission.whole
            and (hazard := self.hazards.of(ts))
            and hazard.kind == "write"
        ]

    def bill(self, ws: WorkerState, gone: Collection[WorkerState]) -> Bill:
        """For the end of `ws`, were the workers that are `gone` never to come back.

        One that still answers is to hand over all that it alone has.
        """
        bill = Bill()
        bill.obstacle = (
            ("its worker holds an actor" if ws.actors else "")
            or self._forbidden(ws)
            or self._add_attempts(ws, bill)
            or self._add_results(ws, gone, bill)
        )
        return bill

    def _forbidden(self, ws: WorkerState) -> str:
        for ts in (*ws.processing, *ws.has_what):
            job = self.tasks.peek(ts).submission
            if job.whole and job.unfinished and job.fence_after is None:
                return f"ccam.fence-after is null for the job of {ts.key}"
        return ""

    def _add_attempts(self, ws: WorkerState, bill: Bill) -> str:
        known = self.scheduler.tasks
        cancelled = self.agents.states[ws.address].strangers - {ts.key for ts in ws.processing}
        for key, earlier in self.permits.earlier.items():
            if earlier.attempt.worker == ws.address and not (earlier.restartable or key in known):
                cancelled.add(key)
        if cancelled:
            return (
                f"its worker may still be running {cancelled.pop()}, which was cancelled and may have effects"
            )
        for ts in self._started(ws):
            hazard = self.hazards.of(ts)
            if ts.actor or (hazard and hazard.kind in ("effects", "fixed")):
                return f"its worker has started {ts.key}, which must not run again"
            if self.hazards.is_unproven(ts):
                if not (ts in self.tasks.active and self.tasks.active[ts].submission.whole):
                    return f"its worker has started {ts.key}, which is not protected and may have effects"
                bill.to_prove.append(ts)
        return ""

    def _add_results(self, ws: WorkerState, gone: Collection[WorkerState], bill: Bill) -> str:
        for ts in ws.has_what:
            if not all(holder in gone for holder in ts.who_has or ()):
                continue
            side = self.tasks.side(ts)
            verdicts = [v for e in self.extensions if (v := e.survives(ts, gone)) is not None]
            if self.profiles.answers(ws.address) and not (side or verdicts):
                bill.to_save.append(ts)
                continue
            if not (
                all(verdicts)
                if verdicts
                else ts.run_spec and not (ts.has_lost_dependencies or (side and side.home))
            ):
                return f"its worker holds the only copy of {ts.key}, which cannot be computed again"
            if verdicts or side:
                continue
            if self.versions.digest(ts) is not None or not self.costs.is_reproducible(ts):
                bill.to_save.append(ts)
        return ""
