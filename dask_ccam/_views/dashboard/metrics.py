"""`dask_ccam_*` metrics, in Prometheus's text format.

They stay out of the process-wide registry, where every scheduler and worker of a process would report
every other's.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, get_args

from dask.utils import key_split
from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from dask_ccam._protocol.snapshot import Outcome, Snapshot, WorkerState
from dask_ccam._views.wording import full_names

_TOTALS = {
    "decoded_blocks": "Blocks decoded from parity",
    "recomputed_blocks": "Blocks recomputed because the accuracy guard rejected their decoding",
    "refused_decodes": "Decodes that the accuracy guard refused",
    "rescued_tasks": "Tasks taken over from a straggler",
    "moved_tasks": "Rescued tasks that had not started, and were moved",
    "copied_tasks": "Rescued tasks that got a second copy",
    "fenced_workers": "Workers ended to free a write or a shuffle",
    "restarted_shuffles": "Shuffles restarted without a straggler",
    "rebuilt_chunks": "Persisted chunks rebuilt from parity",
    "backed_up_results": "Dear results that were given a copy or parity",
    "restored_results": "Results that a receipt or a backup saved from a worker's end",
    "moved_shuffle_shares": "Workers' shares of a shuffle that were taken from them without a restart",
    "parity_blocks": "Parity blocks finished",
    "useful_seconds": "Thread time spent on work that was needed",
    "redundant_seconds": "Thread time spent on redundancy, decoding, second copies and cancelled tasks",
    "avoided_seconds": "An estimate of how long plain Dask would have waited",
}
_PER_WORKER: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "straggling": ("1 unless it is healthy", lambda row: int(row["state"] != "healthy")),
    "speed_ratio": ("Speed against its peers, which have 1", lambda row: row["speed"]),
    "silence_seconds": ("Time since it was last heard from", lambda row: row["silence"]),
    "task_median_seconds": ("Median time of its recent tasks", lambda row: row["latency"]["median"]),
    "task_p95_seconds": ("95th percentile of that time", lambda row: row["latency"]["p95"]),
}
_RESIDENT_STATES = ("encoding", "healthy", "repairing", "degraded", "recomputing", "lost")


class _SnapshotCollector(Collector):
    """The metrics of one snapshot."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot

    def collect(self) -> Iterator[Metric]:
        for families in (_totals, _workers, _waits, _products, _residents):
            yield from families(self._snapshot)


def exposition(snapshot: Snapshot) -> bytes:
    return generate_latest(_SnapshotCollector(snapshot))


def _gauge(name: str, meaning: str, value: float | None) -> Metric:
    return GaugeMetricFamily(f"dask_ccam_{name}", meaning, value=value)


def _gauges(name: str, meaning: str, labels: list[str], values: Mapping[Any, float | None]) -> Metric:
    family = GaugeMetricFamily(f"dask_ccam_{name}", meaning, labels=labels)
    for key, value in values.items():
        if value is not None:
            family.add_metric(key if len(labels) > 1 else [key], value)
    return family


def _totals(snapshot: Snapshot) -> Iterator[Metric]:
    totals: dict[str, Any] = {**snapshot, "copied_tasks": snapshot["rescued_tasks"] - snapshot["moved_tasks"]}
    for name, meaning in _TOTALS.items():
        yield CounterMetricFamily(f"dask_ccam_{name}", meaning, value=totals[name])
    yield _gauge("redundant_bytes", "The most memory that redundancy has taken", snapshot["redundant_bytes"])
    states = dict.fromkeys(get_args(Outcome), 0) | Counter(row["state"] for row in snapshot["jobs"])
    yield _gauges("jobs", "The latest jobs by state", ["state"], states)


def _workers(snapshot: Snapshot) -> Iterator[Metric]:
    names, workers = full_names(snapshot), snapshot["workers"]
    states = dict.fromkeys(get_args(WorkerState), 0) | Counter(row["state"] for row in workers.values())
    yield _gauges("workers", "Workers by state", ["state"], states)
    for name, (meaning, read) in _PER_WORKER.items():
        values = {names[address]: read(row) for address, row in workers.items()}
        yield _gauges(f"worker_{name}", meaning, ["worker"], values)


def _waits(snapshot: Snapshot) -> Iterator[Metric]:
    names, waiting = full_names(snapshot), snapshot["waiting"]
    tasks = Counter((names[row["worker"]], key_split(row["task"]), row["reason"]) for row in waiting)
    meaning = "Tasks that a straggler holds up and that may not run elsewhere"
    yield _gauges("waiting_tasks", meaning, ["worker", "task_prefix", "reason"], tasks)
    longest = max((snapshot["time"] - row["since"] for row in waiting), default=0)
    yield _gauge("longest_wait_seconds", "How long the oldest of those tasks has been waited for", longest)


def _products(snapshot: Snapshot) -> Iterator[Metric]:
    products = snapshot["products"]
    yield _gauge("running_groups", "Groups being computed", sum(row["running"] for row in snapshot["groups"]))
    left = [row["total"] - row["done"] for row in products if row["total"] and row["finished"] is None]
    yield _gauge("running_products", "Products being computed", len(left))
    yield _gauge("product_tasks_remaining", "Their tasks that have not finished", sum(left))
    if products:
        yield _gauge("redundancy", "Redundancy of the latest product", products[-1]["redundancy"])


def _residents(snapshot: Snapshot) -> Iterator[Metric]:
    rows = snapshot["residents"]
    states = dict.fromkeys(_RESIDENT_STATES, 0) | Counter(row["state"] for row in rows)
    yield _gauges("resident_arrays", "Resident data sets by state", ["state"], states)
    yield _gauges(
        "resident_kinds", "Resident data sets by kind", ["kind"], Counter(row["kind"] for row in rows)
    )
    yield _gauge("resident_bytes", "Memory held by resident data", sum(row["nbytes"] for row in rows))
    workers = min((row["spare"] for row in rows), default=None)
    yield _gauge("resident_spare_workers", "Workers that the least protected data set can lose", workers)
    hosts = min((row["spare_hosts"] for row in rows if "spare_hosts" in row), default=None)
    yield _gauge("resident_spare_hosts", "Hosts that the least protected data set can lose", hosts)
