"""The layout of `report().to_dict()`. Everything in it is JSON; times are Unix seconds."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, Literal, NotRequired, TypedDict, cast, get_type_hints

from dask_ccam._clock import time

WorkerState = Literal["healthy", "slow", "failing", "paused", "unresponsive"]
Outcome = Literal["running", "finished", "failed", "cancelled"]
SpanKind = Literal["plain", "parity", "decode", "cancelled", "rescued", "other"]


FEATURES_ROWS = ("products", "residents")


class JobRow(TypedDict):
    """The work of one name that a client has submitted. The rows about it have its id as their `job`."""

    id: int
    name: str
    state: Outcome
    done: int  # of its tasks
    total: int
    started: float
    finished: float | None
    totals: dict[str, float]  # its part of those of the snapshot, where that is not 0


class Latency(TypedDict):
    """Seconds that a worker's recent tasks took; None before the first."""

    count: int
    median: float | None
    p95: float | None
    max: float | None


class WorkerRow(TypedDict):
    """One worker's health."""

    name: str
    state: WorkerState
    reason: str
    speed: float  # against its peers, which have 1
    silence: float  # seconds since it was last heard from
    bandwidth: float | None  # bytes a second
    latency: Latency
    rescued_tasks: int  # taken over from it


class Span(TypedDict):
    """One task on the timeline."""

    worker: str  # address
    task: str
    kind: SpanKind
    start: float
    stop: float
    running: bool
    job: int  # or 0


class GroupRow(TypedDict):
    """One race of any k of n blocks."""

    name: str
    k: int
    n: int
    arrived: int
    decoded: int
    started: float
    reached_k: float | None
    running: bool
    job: int


class ProductRow(TypedDict):
    """One product's redundancy and progress."""

    name: str
    code: str
    requested: int | str
    redundancy: int  # chosen for its latest group
    reason: str
    done: int  # of its tasks, in its latest run
    total: int
    state: Outcome
    started: float
    finished: float | None
    job: int


class ResidentRow(TypedDict):
    """One data set that stays on the workers."""

    name: str
    kind: str  # "coded", "replicated", "persisted" or "promoted"
    shape: list[int]
    k: int
    n: int
    nbytes: int  # held by the cluster
    data_bytes: int  # of those, the data itself, once
    copied_bytes: int  # and the copies that Dask has made for readers; the rest is redundancy
    job: int
    spare: int  # workers that it can lose right now
    state: str  # "encoding", "healthy", "repairing", "degraded", "recomputing" or "lost"
    spare_hosts: NotRequired[int]  # whole hosts that it can lose right now
    note: NotRequired[str]  # why it was promoted, or why it survives less than was asked for


class WaitRow(TypedDict):
    """A task that is overdue or that a straggler holds up, and that the plugin may not run elsewhere."""

    task: str
    worker: str  # address
    since: float
    reason: str
    remedy: str  # what the user could change, or ""
    job: int
    stack: NotRequired[list[str]]  # where it is, the innermost call last, if its worker can say


class Event(TypedDict):
    """Something that happened to a worker, or (with no address) to the cluster."""

    time: float
    worker: str  # address
    message: str
    job: int
    lasting: bool  # it stays in view: a worker has left, or an effect is repeated


class Snapshot(TypedDict):
    """All that the views know."""

    time: float
    decoded_blocks: int
    recomputed_blocks: int
    refused_decodes: int  # by the accuracy guard
    rescued_tasks: int
    moved_tasks: int  # those of them that had not started; the others got a second copy
    fenced_workers: int
    restarted_shuffles: int
    rebuilt_chunks: int
    backed_up_results: int
    restored_results: int  # from a receipt, a copy or parity, when their last other holder had gone
    moved_shuffle_shares: int
    parity_blocks: int  # finished
    useful_seconds: float  # of thread time
    redundant_seconds: float  # on parities, encoding, decoding, second copies and cancelled tasks
    redundant_bytes: int  # the most memory that their results, and backups, have taken at once
    avoided_seconds: float  # an estimate of how long plain Dask would have waited
    workers: dict[str, WorkerRow]  # by address
    departed: dict[str, str]  # the names of workers that have lately left, by address
    waiting: list[WaitRow]
    jobs: list[JobRow]  # these lists are bounded, oldest first
    products: list[ProductRow]
    groups: list[GroupRow]
    residents: list[ResidentRow]
    timeline: list[Span]
    events: list[Event]


def empty() -> Snapshot:
    """The report of a cluster on which nothing has happened."""
    nothing = {name: kind() for name, kind in get_type_hints(Snapshot).items()}
    return cast(Snapshot, nothing | {"time": time()})


def to_json_types(value: Any) -> Any:
    """A deep copy with lists for the tuples that Dask's comms make, and None for what JSON cannot say."""
    if isinstance(value, Mapping):
        return {key: to_json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_types(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
