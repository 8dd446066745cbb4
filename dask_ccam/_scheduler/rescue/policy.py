"""When to stop waiting for a straggler."""

from __future__ import annotations

import math

from dask_ccam import _tuning as tuning
from dask_ccam._scheduler.health.durations import Estimate


def worth_rescuing(waited: float, remaining: float | None, redo: float, idle_thread: bool) -> bool:
    """Whether to start a second copy of work that takes `redo` seconds elsewhere.

    `waited` is the time lost to the straggler so far. `remaining` is how much longer it should need,
    or None if it has gone silent; then waiting ends once it has cost more than redoing.
    """
    if remaining is None:
        return waited >= redo * (tuning.PRICE_ON_IDLE_THREAD if idle_thread else tuning.PRICE_ON_BUSY_THREAD)
    return max(waited, remaining) > redo


def wait_before_move(moves: int, hurried: bool) -> float:
    """How long a straggler keeps a task that has been moved `moves` times.

    A move throws away what the worker has fetched. And a task that holds the GIL silences every worker
    that it goes to, so it has to be given ever longer.
    """
    return 0.0 if hurried and moves < 2 else tuning.HICCUP * 4.0 ** min(max(0, moves - 1), 20)


def remaining_time(seconds: float, elapsed: float, slow_for: float, speed: float) -> float:
    """How much longer a slowed worker needs for a task that takes its peers `seconds`."""
    slowed = min(elapsed, slow_for)
    done = (elapsed - slowed) + slowed * speed
    return max(seconds - done, 0.25 * seconds) / speed


def overdue(elapsed: float, longest: float | None) -> bool:
    """Whether an attempt is stuck, by the `longest` of its like."""
    return elapsed > tuning.OVERDUE_FLOOR + tuning.OVERDUE_FACTOR * (math.inf if longest is None else longest)


def is_late(elapsed: float, estimate: Estimate | None, speed: float) -> bool:
    """Whether a copy is likely to finish before an attempt that waits, on a worker of that speed."""
    return estimate is not None and elapsed > max(tuning.LATE_FLOOR, estimate.limit / speed)


def behind_in_a_storm(elapsed: float, usual: float | None, silent_pulses: float) -> bool:
    """Whether, in stormy weather, a block that takes its peers `usual` seconds is worth an idle thread."""
    behind = usual is not None and elapsed > tuning.NOISE + tuning.LATE_FACTOR * usual
    return behind or silent_pulses > tuning.LATE_PULSES


def patience(estimate: Estimate, late_copies: int) -> float:
    """How long a copy may try its luck. It grows, since a task may be both stuck and long by nature."""
    first = max(tuning.LATE_FLOOR, min(estimate.limit, tuning.OVERDUE_FACTOR * estimate.longest))
    return (first + tuning.FORK_ALLOWANCE) * 2.0 ** min(max(0, late_copies - 1), 30)


def trial_seconds(estimate: Estimate) -> float:
    """After which a suspect has failed its trial."""
    return patience(estimate, 0) / tuning.RECOVERED_ABOVE


class Allowance:
    """The seconds that copies may still waste. It starts afresh when the cluster has been idle."""

    def __init__(self) -> None:
        self._credit = self._useful = 0.0
        self._when = -math.inf

    def earn(self, now: float, useful: float) -> None:
        """`useful` counts the seconds of all finished tasks."""
        idle = now - self._when > tuning.EVIDENCE_LIFE
        self._credit = 0.0 if idle else self._credit + tuning.WASTE_SHARE * (useful - self._useful)
        self._useful, self._when = useful, now

    def gain(self, seconds: float) -> None:
        """A copy that has won shows that others are worth trying."""
        self._credit += seconds

    def waste(self, seconds: float) -> None:
        self._credit -= seconds

    def covers(self, committed: float, elapsed: float, overdraft: float) -> bool:
        """For one more copy. An attempt's own time counts as work, so one that hangs gets it in the end."""
        return self._credit + tuning.WASTE_SHARE * elapsed + tuning.LATE_MARGIN * overdraft >= committed


def is_outpaced(left: float, elsewhere: float) -> bool:
    """Whether a copy would be done well before an attempt that has so many seconds left."""
    return left > tuning.LATE_MARGIN * (elsewhere + tuning.FORK_ALLOWANCE)
