"""`dask_ccam_*` metrics, appended to the scheduler's `/metrics`.

They have a registry of their own. In the process-wide one, every scheduler and worker of a process would
report every other's.
"""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, get_args

from dask_ccam._compat.http import add_route, dask_route
from dask_ccam._protocol.snapshot import Snapshot, WorkerState

if TYPE_CHECKING:
    from distributed import Scheduler
    from prometheus_client import Metric

logger = logging.getLogger(__name__)

_TOTALS = {
    "decoded_blocks": "Blocks decoded from parity",
    "recomputed_blocks": "Blocks recomputed because the accuracy guard rejected their decoding",
    "rescued_tasks": "Tasks taken over from a straggler",
    "parity_blocks": "Parity blocks finished",
    "useful_seconds": "Thread time spent on work that was needed",
    "redundant_seconds": "Thread time spent on parities, decoding, second copies and cancelled tasks",
}
_RESIDENT_STATES = ("encoding", "healthy", "repairing", "degraded", "lost")


def serve(scheduler: Scheduler, snapshot: Callable[[], Snapshot]) -> Callable[[], None]:
    route = dask_route(scheduler, "/metrics")
    try:
        import prometheus_client
    except ImportError:
        route = None
    if route is None:
        return lambda: None

    class Collector:
        def collect(self) -> Iterator[Metric]:
            return families(snapshot())

    registry = prometheus_client.CollectorRegistry()
    registry.register(Collector())

    class MetricsHandler(route.target):  # type: ignore[name-defined]
        def get(self) -> None:
            super().get()
            try:
                self.write(b"\n" + prometheus_client.generate_latest(registry))
            except Exception:
                logger.exception("dask_ccam's metrics are left out of this scrape")

    return add_route(scheduler, "/metrics", MetricsHandler, **route.target_kwargs)


def families(snapshot: Snapshot) -> Iterator[Metric]:
    from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

    def gauge(name: str, meaning: str, label: str, values: dict[str, Any]) -> Metric:
        family = GaugeMetricFamily(f"dask_ccam_{name}", meaning, labels=[label])
        for key, value in values.items():
            if value is not None:
                family.add_metric([key], value)
        return family

    totals: dict[str, Any] = dict(snapshot)
    for total, meaning in _TOTALS.items():
        yield CounterMetricFamily(f"dask_ccam_{total}", meaning, value=totals[total])

    workers = {str(row["name"]): row for row in snapshot["workers"].values()}
    states = Counter(row["state"] for row in workers.values())
    yield gauge("workers", "Workers by state", "state", {key: states[key] for key in get_args(WorkerState)})
    per_worker: dict[str, tuple[str, Callable[[Any], Any]]] = {
        "straggling": ("1 if slow or unresponsive", lambda row: int(row["state"] != "healthy")),
        "speed_ratio": ("Speed against its peers, which have 1", lambda row: row["speed"]),
        "silence_seconds": ("Time since it was last heard from", lambda row: row["silence"]),
        "task_median_seconds": ("Median time of its recent tasks", lambda row: row["latency"]["median"]),
        "task_p95_seconds": ("95th percentile of that time", lambda row: row["latency"]["p95"]),
    }
    for name, (meaning, read) in per_worker.items():
        yield gauge(f"worker_{name}", meaning, "worker", {key: read(row) for key, row in workers.items()})

    running = sum(group["running"] for group in snapshot["groups"])
    yield GaugeMetricFamily("dask_ccam_running_groups", "Groups of blocks being computed", value=running)
    if products := snapshot["products"]:
        chosen = products[-1]["redundancy"]
        yield GaugeMetricFamily("dask_ccam_redundancy", "Redundancy of the latest product", value=chosen)

    residents = snapshot["residents"]
    health = dict.fromkeys(_RESIDENT_STATES, 0) | Counter(row["state"] for row in residents)
    yield gauge("resident_arrays", "Resident arrays by state", "state", health)
    held = sum(row["nbytes"] for row in residents)
    yield GaugeMetricFamily("dask_ccam_resident_bytes", "Memory held by resident arrays", value=held)
