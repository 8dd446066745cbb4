"""Which worker straggles when, in one job. Every strategy meets the same faults."""

from __future__ import annotations

import math
import random

from dask_ccam._simulation.scenario import Scenario

WORKER_TTL = 300.0  # Dask gives a frozen worker up after this long; here it thaws


class FaultSchedule:
    """The truth about one job's stragglers, which no remedy may look at."""

    def __init__(self, scenario: Scenario, seed: str) -> None:
        self._s = scenario
        self._random = random.Random(seed)
        self.speed = scenario.straggler_speed
        self._length = scenario.spell or (WORKER_TTL if scenario.fault == "freeze" else math.inf)
        self._spells: list[dict[int, float]] = []

    def _spell(self, number: int) -> dict[int, float]:
        """The stragglers of one spell, each with the time since which it has straggled without a break."""
        s = self._s
        while len(self._spells) <= number:
            count = len(self._spells)
            if count and not s.spell:
                return {}
            if s.stragglers is None:
                drawn = [worker for worker in range(s.workers) if self._random.random() < s.probability]
            else:
                drawn = list(range(s.stragglers))
            start, before = (s.onset + count * self._length, self._spells[-1]) if count else (s.onset, {})
            self._spells.append({worker: before.get(worker, start) for worker in drawn})
        return self._spells[number]

    def stragglers(self, now: float) -> dict[int, float]:
        age = now - self._s.onset
        return self._spell(int(age // self._length)) if age >= 0 else {}

    def finish(self, worker: int, start: float, seconds: float, sending: bool = False) -> float:
        """When a worker is done with what would take a healthy one `seconds`."""
        s = self._s
        if start + seconds <= s.onset or not seconds or (s.fault == "link" and not sending):
            return start + seconds
        now = max(start, s.onset)
        seconds -= now - start
        number = int((now - s.onset) // self._length)
        while True:
            speed = self.speed if worker in self._spell(number) else 1.0
            end = s.onset + (number + 1) * self._length if s.spell or not number else math.inf
            if speed and seconds <= (end - now) * speed:
                return now + seconds / speed
            seconds -= (end - now) * speed
            now, number = end, number + 1
