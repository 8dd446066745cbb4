"""How long each kind of work takes a healthy worker, from the attempts that have finished."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Collection, Hashable
from typing import NamedTuple

from dask_ccam import _tuning as tuning


class Work(NamedTuple):
    """What one task has to do, as far as it can be compared with others."""

    kind: Hashable
    size: float  # the bytes of its inputs, or its operations
    counted: bool = False  # the latter, so its time is known to follow its size


class Estimate(NamedTuple):
    """The seconds of one task at full speed."""

    usual: float
    limit: float  # beyond it the task is late; infinite while too few of its like are done
    longest: float  # of its like, lately


class Fit(NamedTuple):
    """The estimate for a kind of work: per unit of size, or else for any size up to the `largest`."""

    estimate: Estimate
    quick: float  # its lower quartile
    spread: float
    proportional: bool
    largest: float

    def scale(self, size: float) -> float:
        return size if self.proportional else max(1.0, size / self.largest)


def fit(samples: Collection[tuple[float, float]], counted: bool) -> Fit:
    """Of (seconds, size) pairs. Time is taken to follow size only where that explains it better."""

    def attempt(proportional: bool) -> Fit:
        times = sorted(seconds / size if proportional else seconds for seconds, size in samples)
        low, usual, high = times[len(times) // 4], times[(len(times) - 1) // 2], times[3 * len(times) // 4]
        enough = counted or len(times) >= tuning.MIN_PEERS_DONE
        # Tukey's fence, on a scale of ratios: wide where tasks differ by nature, and close where they do not.
        limit = tuning.LATE_MARGIN * high * high / low if enough else math.inf
        estimate = Estimate(usual, limit, times[-1] if enough else math.inf)
        return Fit(estimate, low, high / low, proportional, max(size for _, size in samples))

    return attempt(True) if counted else min(attempt(False), attempt(True), key=lambda each: each.spread)


class _Kind:
    """The latest samples of one kind of work."""

    def __init__(self) -> None:
        self.samples: deque[tuple[float, float]] = deque(maxlen=tuning.SAMPLES)
        self.done = self.refit_at = 0
        self.fit: Fit | None = None
        self.on_time: dict[str, float] = {}  # the last two workers that were, and when


class Durations:
    """Its cost and its memory do not grow with the number of tasks."""

    def __init__(self) -> None:
        self._kinds: dict[Hashable, _Kind] = {}

    def done(self, work: Work) -> int:
        return kind.done if (kind := self._kinds.get(work.kind)) else 0

    def _fit(self, work: Work) -> Fit | None:
        if (kind := self._kinds.get(work.kind)) is None:
            return None
        if kind.fit is None or kind.done >= kind.refit_at:
            kind.fit = fit(kind.samples, work.counted)
            brief = kind.fit.estimate.longest * kind.fit.scale(kind.fit.largest) < tuning.SHORT_TASK
            kind.refit_at = kind.done + (len(kind.samples) if brief else max(1, len(kind.samples) // 4))
        return kind.fit

    def usual(self, work: Work) -> float | None:
        return found.estimate.usual * found.scale(max(work.size, 1.0)) if (found := self._fit(work)) else None

    def quick(self, work: Work) -> float | None:
        """What it takes a worker at full speed, even if half of them are not."""
        return found.quick * found.scale(max(work.size, 1.0)) if (found := self._fit(work)) else None

    def estimate(self, work: Work) -> Estimate | None:
        if (found := self._fit(work)) is None:
            return None
        scale = found.scale(max(work.size, 1.0))
        usual, limit, longest = found.estimate
        return Estimate(usual * scale, limit * scale + 2 * tuning.NOISE, longest * scale)

    def record(self, work: Work, seconds: float) -> None:
        kind = self._kinds.pop(work.kind) if work.kind in self._kinds else _Kind()
        self._kinds[work.kind] = kind
        kind.samples.append((max(seconds, 1e-6), max(work.size, 1.0)))
        kind.done += 1
        if seconds > tuning.SHORT_TASK:
            kind.refit_at = min(kind.refit_at, kind.done + len(kind.samples) // 4)
        if len(self._kinds) > tuning.LONG_HISTORY:
            del self._kinds[next(iter(self._kinds))]

    def pace(self, now: float, worker: str, work: Work, seconds: float) -> float | None:
        """The speed that a finished attempt shows: 1 if it was on time, and None if it says nothing.

        Unless its size is known, a late one counts only if another worker was on time meanwhile.
        """
        if (kind := self._kinds.get(work.kind)) is None:
            return None
        estimate = self.estimate(work) if work.counted or seconds > tuning.STALL else None
        if estimate and work.counted:
            return min(1.0, estimate.usual / seconds) if seconds >= tuning.NOISE else None
        on_time = kind.on_time
        if estimate is None or seconds <= estimate.limit:
            on_time.pop(worker, None)
            on_time[worker] = now
            if len(on_time) > 2:
                del on_time[next(iter(on_time))]
            return 1.0
        witnessed = any(other != worker and then > now - seconds for other, then in on_time.items())
        return estimate.usual / seconds if witnessed else None
