"""A worker's speed against its peers, from the CPU time that it gets."""

from __future__ import annotations

import statistics
from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass

from dask_ccam import _tuning as tuning
from dask_ccam._protocol.messages import ANY_WORK as ANY_WORK


@dataclass(frozen=True, slots=True)
class Effort:
    """An interval throughout which a worker had something to compute."""

    time: float
    wall: float
    cpu: float
    threads: float  # that were busy
    kind: str  # the task prefix, or ANY_WORK if the whole process stalled, whatever it ran


class PeerRates:
    """The rate that some workers have lately kept up on each kind of work.

    One interval may be a burst. A task that mostly waits may have a whole second of other work beside it,
    as when short tasks end or a shuffle's shards come in, and that is not its rate either.
    """

    def __init__(self) -> None:
        self._rates: dict[Hashable, dict[str, tuple[float, float, tuple[float, ...]]]] = {}

    def record(self, now: float, kind: Hashable, worker: str, rate: float) -> None:
        rates = self._rates[kind] = self._rates.pop(kind, {})
        before = rates.pop(worker)[2] if worker in rates else (0.0,) * (rate < tuning.IDLE_BELOW)
        latest = (*before, rate)[-tuning.HABIT :]
        habit = statistics.median_low(latest)
        waits = kind != ANY_WORK and habit < tuning.MIN_CPU_RATE
        rates[worker] = now, habit if waits else statistics.median_low(latest[-3:]), latest
        if len(rates) > tuning.SHORTLIST:
            del rates[next(iter(rates))]
        if len(self._rates) > tuning.HISTORY:
            del self._rates[next(iter(self._rates))]

    def usual(self, now: float, kind: Hashable, but: str = "") -> float | None:
        """The other workers' median, of the same moment if possible: all of them may have slowed."""
        others = [entry for worker, entry in self._rates.get(kind, {}).items() if worker != but]
        for age in (tuning.CONTEMPORARY, tuning.MEMORY):
            if rates := [rate for then, rate, _ in others if now - then < age]:
                return statistics.median_high(rates)
        return None


def recent(efforts: deque[Effort], now: float) -> Iterable[tuple[Effort, float]]:
    """The efforts within the window, newest first, each with the seconds of it that count."""
    left = tuning.WINDOW
    for effort in reversed(efforts):
        if left <= 0 or now - effort.time > tuning.EVIDENCE_LIFE:
            return
        yield effort, min(left, effort.wall)
        left -= effort.wall


def cpu_speed(worker: str, efforts: deque[Effort], peers: PeerRates, now: float) -> float | None:
    """The share of its peers' CPU time that a worker gets on like work; None without enough evidence."""
    evidence = weighted = 0.0
    for effort, seconds in recent(efforts, now):
        process = peers.usual(effort.time, effort.kind, worker)
        if process is None or process < tuning.MIN_CPU_RATE:
            continue
        ratio = effort.cpu / effort.wall / process
        # Peers with more threads at work use more CPU without being any faster.
        if thread := peers.usual(effort.time, (effort.kind, "thread"), worker):
            ratio = max(ratio, effort.cpu / effort.wall / effort.threads / thread)
        evidence += seconds
        weighted += seconds * min(ratio, 1.2)
    return weighted / evidence if evidence >= tuning.MIN_EVIDENCE else None
