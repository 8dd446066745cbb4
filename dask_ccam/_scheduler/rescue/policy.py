"""When to stop waiting for a straggler."""

from __future__ import annotations

import math

# A second copy runs beside the first, so it costs only the thread time that it takes from other work.
PRICE_ON_IDLE_THREAD = 0.1
PRICE_ON_BUSY_THREAD = 0.35

# Healthy workers fall silent too, for a garbage collection or a burst of page faults.
HICCUP = 1.0

OVERDUE_FACTOR = 4.0
OVERDUE_FLOOR = 2.0

# Once this share of blocks meets a straggler, "auto" does not wait for a verdict on a late block's worker.
STORMY_CHANCE = 0.03
LATE_FACTOR = 1.3
LATE_FLOOR = 0.05
LATE_SILENCE = 1.7  # pulses


def worth_rescuing(waited: float, remaining: float | None, redo: float, idle_thread: bool) -> bool:
    """Whether to start a second copy of work that takes `redo` seconds elsewhere.

    `waited` is the time lost to the straggler so far. `remaining` is how much longer it should need,
    or None if it has gone silent; then waiting ends once it has cost more than redoing.
    """
    if remaining is None:
        return waited >= redo * (PRICE_ON_IDLE_THREAD if idle_thread else PRICE_ON_BUSY_THREAD)
    return max(waited, remaining) > redo


def wait_before_move(moves: int, hurried: bool) -> float:
    """How long a straggler keeps a task that has been moved `moves` times.

    A move throws away what the worker has fetched. And a task that holds the GIL silences every worker
    that it goes to, so it has to be given ever longer.
    """
    return 0.0 if hurried and moves < 2 else HICCUP * 4.0 ** min(max(0, moves - 1), 20)


def remaining_time(seconds: float, elapsed: float, slow_for: float, speed: float) -> float:
    """How much longer a slowed worker needs for a task that takes its peers `seconds`."""
    slowed = min(elapsed, slow_for)
    done = (elapsed - slowed) + slowed * speed
    return max(seconds - done, 0.25 * seconds) / speed


def overdue(elapsed: float, usual: float | None) -> bool:
    """Whether one task is stuck on a worker that looks well, as behind a failing disk."""
    return elapsed > OVERDUE_FLOOR + OVERDUE_FACTOR * (math.inf if usual is None else usual)


def late(elapsed: float, usual: float | None, silent_pulses: float) -> bool:
    """Whether, in stormy weather, a block that takes its peers `usual` seconds is worth an idle thread."""
    behind = usual is not None and elapsed > LATE_FLOOR + LATE_FACTOR * usual
    return behind or silent_pulses > LATE_SILENCE
