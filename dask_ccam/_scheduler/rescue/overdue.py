"""Find the running tasks that take too long, though their workers are under no suspicion."""

from __future__ import annotations

from distributed.scheduler import TaskState

from dask_ccam._compat.scheduler import UNFINISHED
from dask_ccam._protocol.marks import Mark
from dask_ccam._scheduler.context import Context
from dask_ccam._scheduler.rescue import policy

MIN_PEERS_DONE = 3


def _usual_seconds(c: Context, ts: TaskState, mark: Mark | None, worker: str, now: float) -> float | None:
    """What the task's like took on other workers, where that can be told."""
    if mark:
        rate = c.profiles.usual_throughput(now, (mark.terms.token, mark.role), but=worker)
        done = ts.group.states["memory"] or ts.group.duration
        return mark.flops / rate if rate else c.costs.mark_seconds(mark) if done else None
    done = len(ts.group) - sum(n for state, n in ts.group.states.items() if state in UNFINISHED)
    # The sum over all that are done, because chunks may differ in size a lot.
    return ts.group.duration if done >= MIN_PEERS_DONE else None


def overdue_tasks(c: Context, now: float) -> list[tuple[TaskState, bool]]:
    """Each with whether it is stuck, and not merely late in stormy weather."""
    stormy = c.weather.chance(now) >= policy.STORMY_CHANCE
    found = []
    for address, post in c.fleet.posts.items():
        silent_pulses = c.profiles.workers[address].silence / c.fleet.interval
        for key, since in post.running.items():
            ts, elapsed = c.scheduler.tasks.get(key), now - since
            if not (stormy or policy.overdue(elapsed, 0.0)) or ts is None or key in c.side.tasks:
                continue
            charge, ws = c.protection.charges.get(ts), ts.processing_on
            if not (charge and charge.rescue and ws and ws.address == address):
                continue
            mark = charge.mark
            usual = _usual_seconds(c, ts, mark, address, now)
            hasty = stormy and mark and mark.role == "panel" and mark.terms.redundancy == "auto"
            if policy.overdue(elapsed, usual):
                found.append((ts, True))
            elif hasty and policy.late(elapsed, usual, silent_pulses):
                found.append((ts, False))
    return found
