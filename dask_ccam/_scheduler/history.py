"""A bounded record of what happened, for `report()` and the dashboard."""

from __future__ import annotations

import statistics
from collections import Counter, deque

from dask_ccam._protocol import snapshot
from dask_ccam._protocol.marks import Terms
from dask_ccam._protocol.snapshot import (
    Event,
    GroupRow,
    Latency,
    ProductRow,
    Snapshot,
    Span,
    SpanKind,
    WorkerRow,
)
from dask_ccam._scheduler.health.profiles import Profile, Profiles

MAX_PRODUCTS = 50


def _latency(profile: Profile) -> Latency:
    times = sorted(profile.latencies)
    if not times:
        return Latency(count=profile.tasks, median=None, p95=None, max=None)
    p95 = times[int(0.95 * len(times))]
    return Latency(count=profile.tasks, median=statistics.median(times), p95=p95, max=times[-1])


class History:
    def __init__(self) -> None:
        self.totals: Counter[str] = Counter()
        self.groups: deque[GroupRow] = deque(maxlen=200)
        self._useful = self._redundant = 0.0
        self._products: dict[str, ProductRow] = {}
        self._timeline: deque[Span] = deque(maxlen=2000)
        self._events: deque[Event] = deque(maxlen=200)

    def note(self, now: float, worker: str, message: str) -> None:
        self._events.append(Event(time=now, worker=worker, message=message))

    def add_span(self, worker: str, task: object, kind: SpanKind, start: float, stop: float) -> None:
        self._timeline.append(
            Span(worker=worker, task=str(task), kind=kind, start=start, stop=stop, running=False)
        )
        if kind in ("plain", "other"):
            self._useful += stop - start
        else:
            self._redundant += stop - start

    def set_choice(self, name: str, terms: Terms, parities: int, reason: str) -> None:
        self._products.pop(name, None)
        self._products[name] = ProductRow(
            name=name,
            code=terms.code,
            requested=terms.redundancy,
            redundancy=parities,
            reason=reason,
            done=0,
            total=0,
            started=0.0,
            finished=None,
        )
        if len(self._products) > MAX_PRODUCTS:
            del self._products[next(iter(self._products))]

    def snapshot(self, profiles: Profiles, running: list[Span]) -> Snapshot:
        bandwidths = profiles.links.bandwidths()
        result = snapshot.empty()
        result["decoded_blocks"] = self.totals["decoded_blocks"]
        result["recomputed_blocks"] = self.totals["recomputed_blocks"]
        result["rescued_tasks"] = self.totals["rescued_tasks"]
        result["parity_blocks"] = self.totals["parity_blocks"]
        result["useful_seconds"] = self._useful
        result["redundant_seconds"] = self._redundant
        result["products"] = list(self._products.values())
        result["groups"] = [row.copy() for row in self.groups]
        result["timeline"] = [*self._timeline, *running]
        result["events"] = list(self._events)
        result["workers"] = {
            address: WorkerRow(
                name=profile.name,
                state=profile.state,
                reason=profile.reason,
                speed=0.0 if profile.state == "unresponsive" else profile.speed,
                silence=profile.silence,
                bandwidth=bandwidths.get(address),
                latency=_latency(profile),
                rescued_tasks=profile.rescued_tasks,
            )
            for address, profile in profiles.workers.items()
        }
        return result
