"""Backups of tiny results: replicas on other hosts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from distributed.scheduler import TaskState, WorkerState

from dask_ccam import _tuning as tuning
from dask_ccam._clock import monotonic
from dask_ccam._resident.memory import is_about_to_spill
from dask_ccam._scheduler.part import Part


def is_pressed(ws: WorkerState) -> bool:
    return is_about_to_spill(ws.memory_limit, ws.nbytes, ws.metrics.get("memory", 0))


@dataclass(eq=False)
class BackupCopies(Part):
    """A replica that a reader has fetched counts too."""

    def __post_init__(self) -> None:
        self.members: dict[TaskState, int] = {}  # with the losses that each is to survive
        self._short: dict[TaskState, float] = {}  # and when to ask for the replicas that it lacks

    def add(self, ts: TaskState, redundancy: int) -> None:
        self.members[ts], self._short[ts] = redundancy, 0.0

    def remove(self, ts: TaskState) -> None:
        self.members.pop(ts, None)
        self._short.pop(ts, None)

    def recount(self, tasks: Iterable[TaskState]) -> None:
        self._short |= {ts: 0.0 for ts in tasks if ts in self.members}

    def _domain(self, ws: WorkerState) -> str:
        return ws.host if len(self.scheduler.host_info) > 1 else ws.address

    def _domains(self, ts: TaskState, but: str = "") -> set[str]:
        staying = (ws for ws in ts.who_has or () if ws in self.scheduler.running and ws.address != but)
        return set(map(self._domain, staying))

    def is_safe(self, ts: TaskState) -> bool:
        return ts in self.members and len(self._domains(ts)) > 1

    def must_keep(self, ts: TaskState, worker: str) -> bool:
        if ts not in self.members or self.scheduler.workers[worker] not in self.scheduler.running:
            return False
        return len(self._domains(ts, but=worker)) < min(len(self._domains(ts)), self.members[ts] + 1)

    def advance(self) -> None:
        now, batches = monotonic(), defaultdict[WorkerState, list[TaskState]](list)
        for ts in [ts for ts, due in self._short.items() if due <= now]:
            taken = self._domains(ts)
            if len(taken) > self.members[ts] or not ts.who_has:
                del self._short[ts]
                continue
            self._short[ts] = now + tuning.RECONSIDER
            for ws in sorted(self.adapter.some_workers(tuning.SHORTLIST), key=lambda ws: ws.nbytes):
                able = (
                    ws in self.scheduler.running and ws not in self.adapter.sidelined and not is_pressed(ws)
                )
                if able and self._domain(ws) not in taken and len(taken) <= self.members[ts]:
                    taken.add(self._domain(ws))
                    batches[ws].append(ts)
        for ws, tasks in batches.items():
            self.adapter.copy_to(ws, *tasks)
