"""How a worker holds up a shuffle."""

from __future__ import annotations

from distributed.scheduler import TaskState, WorkerState

from dask_ccam._clock import monotonic
from dask_ccam._scheduler.part import Part


def is_full(part: Part, ws: WorkerState) -> bool:
    return monotonic() < part.agents.states[ws.address].disk_full_until


def moving_speed(part: Part, ws: WorkerState) -> float:
    """At moving shards, for which a worker whose own tasks are stuck may do well enough."""
    profile = part.profiles.workers[ws.address]
    if profile.state in ("unresponsive", "paused") or is_full(part, ws):
        return 0.0
    return min(profile.vigour, part.costs.link(ws) / part.costs.bandwidth)


def is_bound_to(output: TaskState, ws: WorkerState) -> bool:
    """Dask sends nothing to a paused worker, so such an output waits on the scheduler."""
    return output.processing_on is ws or (
        output.state == "no-worker" and output.worker_restrictions == {ws.address}
    )
