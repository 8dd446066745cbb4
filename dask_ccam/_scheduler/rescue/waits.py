"""The tasks that a straggler holds up and that rescue must leave where they are."""

from __future__ import annotations

from dataclasses import dataclass

from distributed.scheduler import TaskState, WorkerState

from dask_ccam._clock import time
from dask_ccam._protocol.snapshot import WaitRow
from dask_ccam._scheduler.effects.policy import Hazard

MAX_ROWS = 100


@dataclass(slots=True)
class Wait:
    """One such task or result."""

    worker: WorkerState
    hazard: Hazard
    since: float
    obstacle: str = ""  # what keeps a feature from ending the wait


class Waits:
    """Each review finds them anew."""

    def __init__(self) -> None:
        self.current: dict[TaskState, Wait] = {}
        self._before: dict[TaskState, Wait] = {}

    def begin_review(self) -> None:
        self._before, self.current = self.current, {}

    def add(self, ts: TaskState, ws: WorkerState, hazard: Hazard) -> None:
        wait = self.current[ts] = self._before.get(ts) or Wait(ws, hazard, time())
        wait.worker, wait.hazard = ws, hazard

    def clear(self) -> None:
        self._before, self.current = {}, {}

    def rows(self) -> list[WaitRow]:
        oldest = sorted(self.current.items(), key=lambda item: item[1].since)[:MAX_ROWS]
        return [
            WaitRow(
                task=str(ts.key),
                worker=wait.worker.address,
                since=wait.since,
                reason="; ".join(filter(None, (wait.hazard.reason, wait.obstacle))),
                remedy=wait.hazard.remedy,
            )
            for ts, wait in oldest
        ]
