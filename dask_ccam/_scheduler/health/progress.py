"""What a worker's latest attempts say of it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from dask_ccam import _tuning as tuning

KEPT = 3


class Timing(NamedTuple):
    """How one attempt went."""

    started: float
    ended: float
    pace: float  # against its peers; 0 if it failed at what another worker could do
    settled: bool  # the task is not to blame: its size is known, or it went better elsewhere
    kind: Hashable


def overtaken(started: float, now: float, elsewhere: float, kind: Hashable) -> Timing:
    """An attempt that is still running will probably go on for as long again."""
    return Timing(started, now, max(tuning.MIN_SPEED, min(1.0, elsewhere / (now - started)) / 2), True, kind)


def latest(timings: Iterable[Timing], now: float) -> list[Timing]:
    """In the order in which they began, since an old attempt that ends late is no news."""
    live = (t for t in timings if now - t.ended < max(tuning.TIMING_LIFE, KEPT * (t.ended - t.started)))
    return sorted(live, key=lambda timing: timing.started)[-KEPT:]


def proven_pace(timings: Sequence[Timing]) -> float:
    """The best of its last two attempts, or of three if the tasks may be to blame. One may be chance."""
    count = 2 if all(timing.settled for timing in timings[-2:]) else KEPT
    return max(timing.pace for timing in timings[-count:]) if len(timings) >= count else 1.0


def is_in_doubt(timings: Sequence[Timing]) -> bool:
    """Whether its last attempt went badly, and not through the task's fault."""
    return bool(timings) and timings[-1].settled and timings[-1].pace < tuning.SLOW_BELOW


def likely_pace(timings: Sequence[Timing]) -> float:
    """For placement, where one bad attempt is a reason to prefer another worker."""
    return min(proven_pace(timings), (1 + timings[-1].pace) / 2 if is_in_doubt(timings) else 1.0)


def steady_pace(paces: Sequence[float]) -> float:
    """Of a worker whose attempts are slower than the quick among their like, by more than chance explains.

    Where many workers are so, none of those attempts is late. Three that agree are enough, and tasks that
    differ by nature need more.
    """
    logs = [math.log(pace) for pace in paces]
    for recent in (logs[-KEPT:], logs) if len(logs) >= KEPT else ():
        count, mean = len(recent), sum(recent) / len(recent)
        spread = math.sqrt(sum((each - mean) ** 2 for each in recent) / (count - 1))
        # So many spreads behind the lower quartile is a usual worker once in a hundred, by the noncentral t.
        if math.exp(mean) <= tuning.STEADY_BELOW and -mean > spread * (1.1 + 7.5 / (count - 2)):
            return math.exp(mean)
    return 1.0
