"""When to end a worker, when to take it for dead, and when to start a shuffle afresh."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

from dask_ccam import _tuning as tuning

Fate = Literal["killed", "crashed", "exhausted"]  # from outside, by its own doing, or for want of memory
_FROM_OUTSIDE = (-9, -15, 128 + 15)  # SIGKILL and SIGTERM


class Activity(NamedTuple):
    """The counters of a worker's process, which its nanny can read while the worker cannot answer."""

    clock: float
    cpu: float
    wakes: int  # of the thread that runs its event loop


def is_still(before: Activity, after: Activity) -> bool:
    return before.wakes == after.wakes and after.cpu - before.cpu < 0.02 * (after.clock - before.clock) + 1e-3


def waits_for_the_gil(before: Activity, after: Activity) -> bool:
    return after.wakes - before.wakes > tuning.GIL_WAKES * (after.clock - before.clock)


def longest_excuse(usual_seconds: float) -> float:
    """How long a task may hold the GIL before its worker counts as silent."""
    return max(tuning.GIL_EXCUSE, tuning.OVERDUE_FACTOR * usual_seconds)


def is_hung(waited: float, longest: float, fence_after: float, ends: int) -> bool:
    """Whether a write is worth its worker. Each end doubles the patience, so a long write gets done."""
    stuck = max(fence_after, tuning.OVERDUE_FLOOR + tuning.OVERDUE_FACTOR * longest)
    return waited > stuck * 2.0 ** min(ends, 30)


def lease_seconds(fence_after: float, workers: int) -> float:
    return max(fence_after, tuning.MIN_LEASE, tuning.RENEWALS * workers / tuning.RENEWALS_PER_SECOND)


def lease_is_over(out_of_reach: float, lease: float) -> bool:
    """Whether a nanny that has been out of reach for so long has surely stopped any write."""
    return out_of_reach > lease * (1 + tuning.CLOCK_DRIFT) + tuning.LEASE_MARGIN


def fate(exit_code: int) -> Fate:
    return "killed" if exit_code in _FROM_OUTSIDE else "crashed"


def may_fail(blame: int, allowed_failures: int) -> bool:
    """Whether one more death fails a task. Each that shows no sign of its doing is a part of one."""
    return blame >= allowed_failures * tuning.UNEXPLAINED_DEATHS


def output_slots(speeds: Mapping[str, float]) -> list[str]:
    """The workers, each as often as its share of a shuffle's outputs asks."""
    slots = {worker: max(1, round(tuning.SHUFFLE_SLOTS * speed)) for worker, speed in speeds.items()}
    common = math.gcd(*slots.values())
    return [worker for worker, count in slots.items() for _ in range(count // common)]


def worth_restarting(waited: float, speed: float, redo: float, left: float, restarts: int) -> bool:
    """Whether a shuffle is sooner done without a straggler, which is silent if it has no `speed`.

    A restart loses `redo` seconds. The straggler has `left` seconds of work at its peers' speed.
    Every restart doubles the patience, so that a shuffle ends on any cluster.
    """
    lost = waited * (1 - speed)
    if lost < max(tuning.RESTART_FLOOR, tuning.RESTART_PRICE * redo) * 2.0 ** min(restarts, 30):
        return False
    return not speed or max(lost, left * (1 / speed - 1)) > redo
