"""When to end a worker, when to take it for dead, and when to start a shuffle afresh."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

# A thread that waits for the GIL wakes every 5 ms. An event loop that is stopped or stuck never does.
GIL_WAKES = 60.0  # a second
MIN_EXCUSE = 10.0
EXCUSE_FACTOR = 4.0

RENEWALS = 4  # in the life of a lease
RENEWALS_PER_SECOND = 200  # over the whole cluster, at most
MIN_LEASE = 1.0
LEASE_MARGIN = 0.5  # for the nanny to suspend its worker
CLOCK_DRIFT = 0.05

MIN_RESTART_WAIT = 0.5
RESTART_PRICE = 0.25  # share of a restart's cost that a straggler must have lost first
SLOTS = 4  # of a shuffle's outputs, for a worker at full speed


class Activity(NamedTuple):
    """The counters of a worker's process, which its nanny can read while the worker cannot answer."""

    clock: float
    cpu: float
    wakes: int  # of the thread that runs its event loop


def is_still(before: Activity, after: Activity) -> bool:
    return before.wakes == after.wakes and after.cpu - before.cpu < 0.02 * (after.clock - before.clock) + 1e-3


def waits_for_the_gil(before: Activity, after: Activity) -> bool:
    return after.wakes - before.wakes > GIL_WAKES * (after.clock - before.clock)


def longest_excuse(usual_seconds: float) -> float:
    """How long a task may hold the GIL before its worker counts as silent."""
    return max(MIN_EXCUSE, EXCUSE_FACTOR * usual_seconds)


def lease_seconds(fence_after: float, workers: int) -> float:
    return max(fence_after, MIN_LEASE, RENEWALS * workers / RENEWALS_PER_SECOND)


def lease_is_over(out_of_reach: float, lease: float) -> bool:
    """Whether a nanny that has been out of reach for so long has surely stopped any write."""
    return out_of_reach > lease * (1 + CLOCK_DRIFT) + LEASE_MARGIN


def output_slots(speeds: Mapping[str, float]) -> list[str]:
    """The workers, each as often as its share of a shuffle's outputs asks."""
    slots = {worker: max(1, round(SLOTS * speed)) for worker, speed in speeds.items()}
    common = math.gcd(*slots.values())
    return [worker for worker, count in slots.items() for _ in range(count // common)]


def worth_restarting(waited: float, speed: float, redo: float, left: float, restarts: int) -> bool:
    """Whether a shuffle is sooner done without a straggler, which is silent if it has no `speed`.

    A restart loses `redo` seconds. The straggler has `left` seconds of work at its peers' speed.
    Every restart doubles the patience, so that a shuffle ends on any cluster.
    """
    lost = waited * (1 - speed)
    if lost < max(MIN_RESTART_WAIT, RESTART_PRICE * redo) * 2.0 ** min(restarts, 30):
        return False
    return not speed or max(lost, left * (1 / speed - 1)) > redo
