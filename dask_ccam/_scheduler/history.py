"""A bounded record of what happened, for `report()` and the dashboard."""

from __future__ import annotations

from collections import Counter, deque

from dask_ccam import _tuning as tuning
from dask_ccam._clock import time
from dask_ccam._protocol import snapshot
from dask_ccam._protocol.snapshot import Event, GroupRow, Snapshot, Span, SpanKind, WorkerRow


class History:
    """Running totals, and the latest races, tasks and events."""

    def __init__(self) -> None:
        self.totals: Counter[str] = Counter()
        self.groups: deque[GroupRow] = deque(maxlen=tuning.HISTORY)
        self.useful_seconds = self._redundant = 0.0
        self._departed: dict[str, str] = {}
        self._timeline: deque[tuple[str, object, SpanKind, float, float]] = deque(maxlen=tuning.LONG_HISTORY)
        self._events: deque[Event] = deque(maxlen=tuning.HISTORY)

    def note(self, worker: str, message: str) -> None:
        self._events.append(Event(time=time(), worker=worker, message=message))

    def add_span(self, worker: str, task: object, kind: SpanKind, start: float, stop: float) -> None:
        self._timeline.append((worker, task, kind, start, stop))
        if kind in ("plain", "other"):
            self.useful_seconds += stop - start
        else:
            self._redundant += stop - start

    def depart(self, address: str, name: str) -> None:
        self._departed[address] = name
        if len(self._departed) > tuning.HISTORY:
            del self._departed[next(iter(self._departed))]

    def snapshot(self, workers: dict[str, WorkerRow], running: list[Span]) -> Snapshot:
        result = snapshot.empty()
        result.update(self.totals)  # type: ignore[typeddict-item]
        result["useful_seconds"] = self.useful_seconds
        result["redundant_seconds"] = self._redundant
        result["departed"] = dict(self._departed)
        result["groups"] = [row.copy() for row in self.groups]
        result["timeline"] = [
            Span(worker=worker, task=str(task), kind=kind, start=start, stop=stop, running=False)
            for worker, task, kind, start, stop in self._timeline
        ] + running
        result["events"] = list(self._events)
        result["workers"] = workers
        return result
