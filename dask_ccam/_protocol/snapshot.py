"""The layout of `report().to_dict()`. Everything in it is JSON; times are Unix seconds."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from typing import Any, Literal, TypedDict

WorkerState = Literal["healthy", "slow", "unresponsive"]
SpanKind = Literal["plain", "parity", "decode", "cancelled", "rescued", "other"]


class Latency(TypedDict):
    """Seconds that a worker's recent tasks took; None before the first."""

    count: int
    median: float | None
    p95: float | None
    max: float | None


class WorkerRow(TypedDict):
    name: str
    state: WorkerState
    reason: str
    speed: float  # against its peers, which have 1
    silence: float  # seconds since it was last heard from
    bandwidth: float | None  # bytes a second
    latency: Latency
    rescued_tasks: int  # taken over from it


class Span(TypedDict):
    worker: str  # address
    task: str
    kind: SpanKind
    start: float
    stop: float
    running: bool


class GroupRow(TypedDict):
    name: str
    k: int
    n: int
    arrived: int
    decoded: int
    started: float
    reached_k: float | None
    running: bool


class ProductRow(TypedDict):
    name: str
    code: str
    requested: int | str
    redundancy: int  # chosen for its latest group
    reason: str


class ResidentRow(TypedDict):
    name: str
    kind: str  # "coded" or "replicated"
    shape: list[int]
    k: int
    n: int
    nbytes: int  # held by the cluster
    spare: int  # workers that it can lose right now
    state: str  # "encoding", "healthy", "repairing", "degraded" or "lost"


class Event(TypedDict):
    time: float
    worker: str  # address
    message: str


class Snapshot(TypedDict):
    time: float
    decoded_blocks: int
    recomputed_blocks: int
    rescued_tasks: int
    parity_blocks: int  # finished
    useful_seconds: float  # of thread time
    redundant_seconds: float  # on parities, decoding, second copies and cancelled tasks
    workers: dict[str, WorkerRow]  # by address
    products: list[ProductRow]  # these lists are bounded, oldest first
    groups: list[GroupRow]
    residents: list[ResidentRow]
    timeline: list[Span]
    events: list[Event]


def empty() -> Snapshot:
    """The report of a cluster on which nothing has happened."""
    return Snapshot(
        time=time.time(),
        decoded_blocks=0,
        recomputed_blocks=0,
        rescued_tasks=0,
        parity_blocks=0,
        useful_seconds=0.0,
        redundant_seconds=0.0,
        workers={},
        products=[],
        groups=[],
        residents=[],
        timeline=[],
        events=[],
    )


def to_json_types(value: Any) -> Any:
    """A deep copy with lists for the tuples that Dask's comms make, and None for what JSON cannot say."""
    if isinstance(value, Mapping):
        return {key: to_json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_types(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
