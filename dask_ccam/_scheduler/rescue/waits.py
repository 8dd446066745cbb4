"""The tasks that a straggler holds up and that rescue must leave where they are."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from distributed.scheduler import TaskState, WorkerState

from dask_ccam._clock import time
from dask_ccam._protocol.snapshot import WaitRow
from dask_ccam._scheduler.effects.policy import SHUFFLE, Hazard
from dask_ccam._scheduler.tasks import TrackedTasks

MAX_ROWS = 100


@dataclass(slots=True)
class Wait:
    """One such task or result."""

    worker: WorkerState
    hazard: Hazard
    since: float
    obstacle: str = ""  # what keeps a feature from ending the wait
    overdue: bool = False  # it is running, and has taken far longer than its like
    is_ending: bool = False  # that feature is only biding its time
    stack: Sequence[str] = ()

    @property
    def reason(self) -> str:
        return "; ".join(filter(None, (self.hazard.reason, self.obstacle)))


class Waits:
    """Each review finds them anew."""

    def __init__(self) -> None:
        self._shuffles: dict[TaskState, Wait] = {}
        self.current: dict[TaskState, Wait] = {}
        self._before: dict[TaskState, Wait] = {}

    def keep_shuffles(self, barriers: Iterable[tuple[TaskState, WorkerState, str]]) -> None:
        """Each with the worker that it cannot shed, and why. None of its tasks need be on that worker."""
        before, self._shuffles = self._shuffles, {}
        for ts, ws, obstacle in barriers:
            self._shuffles[ts] = Wait(ws, SHUFFLE, before[ts].since if ts in before else time(), obstacle)

    def begin_review(self) -> None:
        self._before, self.current = self.current, {}

    def add(self, ts: TaskState, ws: WorkerState, hazard: Hazard) -> None:
        wait = self.current[ts] = self._before.get(ts) or Wait(ws, hazard, time())
        wait.worker, wait.hazard, wait.overdue = ws, hazard, False

    def add_overdue(self, ts: TaskState, ws: WorkerState, hazard: Hazard) -> None:
        if ts not in self.current:
            self.add(ts, ws, hazard)
        self.current[ts].overdue = True

    def clear(self) -> None:
        self._before, self.current, self._shuffles = {}, {}, {}

    def items(self) -> Iterable[tuple[TaskState, Wait]]:
        return (self._shuffles | self.current).items()

    def rows(self, tasks: TrackedTasks) -> list[WaitRow]:
        oldest = sorted(self.items(), key=lambda item: item[1].since)[:MAX_ROWS]
        return [
            WaitRow(
                task=str(ts.key),
                worker=wait.worker.address,
                since=wait.since,
                reason=wait.reason,
                remedy=wait.hazard.remedy,
                job=job.id if (job := tasks.job_awaiting(ts)) else 0,
                stack=list(wait.stack),
            )
            for ts, wait in oldest
        ]
