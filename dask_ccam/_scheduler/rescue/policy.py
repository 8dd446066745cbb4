"""When to stop waiting for a straggler."""

from __future__ import annotations

import math

from dask_ccam import _tuning as tuning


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


def overdue(elapsed: float, usual: float | None) -> bool:
    """Whether one task is stuck on a worker that looks well, as behind a failing disk."""
    return elapsed > tuning.OVERDUE_FLOOR + tuning.OVERDUE_FACTOR * (math.inf if usual is None else usual)


def late(elapsed: float, usual: float | None, silent_pulses: float) -> bool:
    """Whether, in stormy weather, a block that takes its peers `usual` seconds is worth an idle thread."""
    behind = usual is not None and elapsed > tuning.NOISE + tuning.LATE_FACTOR * usual
    return behind or silent_pulses > tuning.LATE_PULSES
