"""Find the running tasks that take too long, though their workers are under no suspicion."""

from __future__ import annotations

from dataclasses import dataclass

from distributed.scheduler import TaskState

from dask_ccam import _tuning as tuning
from dask_ccam._compat.scheduler import UNFINISHED
from dask_ccam._protocol.marks import Mark
from dask_ccam._scheduler.health.frequency import StragglerRate
from dask_ccam._scheduler.part import Part
from dask_ccam._scheduler.rescue import policy


@dataclass(eq=False)
class OverdueTasks(Part):
    """Compares running tasks with their finished peers."""

    straggler_rate: StragglerRate

    def _usual_seconds(self, ts: TaskState, mark: Mark | None, worker: str, now: float) -> float | None:
        """What the task's like took on other workers, where that can be told."""
        if mark:
            rate = self.profiles.usual_throughput(now, (mark.terms.token, mark.role), but=worker)
            done = ts.group.states["memory"] or ts.group.duration
            return mark.flops / rate if rate else self.costs.mark_seconds(mark) if done else None
        done = len(ts.group) - sum(n for state, n in ts.group.states.items() if state in UNFINISHED)
        # The sum over all that are done, because chunks may differ in size a lot.
        return ts.group.duration if done >= tuning.MIN_PEERS_DONE else None

    def find(self, now: float) -> list[tuple[TaskState, bool]]:
        """Each with whether it is stuck, and not merely late in a storm of stragglers."""
        stormy = self.straggler_rate.chance(now) >= tuning.STORMY_CHANCE
        found = []
        for address, agent in self.agents.states.items():
            silent_pulses = self.profiles.workers[address].silence / self.agents.interval
            for key, since in agent.running.items():
                ts, elapsed = self.scheduler.tasks.get(key), now - since
                if not (stormy or policy.overdue(elapsed, 0.0)) or ts is None or self.tasks.side(ts):
                    continue
                record, ws = self.tasks.active.get(ts), ts.processing_on
                if not (record and record.rescue and ws and ws.address == address):
                    continue
                mark = record.mark
                usual = self._usual_seconds(ts, mark, address, now)
                hasty = stormy and mark and mark.impatient
                if policy.overdue(elapsed, usual):
                    found.append((ts, True))
                elif hasty and policy.late(elapsed, usual, silent_pulses):
                    found.append((ts, False))
        return found
