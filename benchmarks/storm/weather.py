"""The faults of one run."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.harness.faults import Fault
from benchmarks.harness.pacer import PacedWorkers

SLOWDOWN = 10
FLAKY_CHANCE = 0.1
FLAKY_SPELL = 2.0  # seconds between redraws of who is slow
WEATHERS = {
    "calm": "All well",
    "slow": f"One worker {SLOWDOWN}x slower",
    "uneven": "Half at half speed",
    "flaky": "Flaky",
    "freeze": "One frozen",
    "kill": "One killed",
}


def faults(
    cluster: PacedWorkers, weather: str, calm: float, until: float, rng: np.random.Generator
) -> list[Fault]:
    """For a job that takes `calm` seconds when all is well. They are lifted at `until`."""
    pick, size = int(rng.integers(1 << 16)), cluster.size
    moment = calm * rng.uniform(0.05, 0.6)

    def strike(fault: Callable[[int], None]) -> None:
        busy = cluster.busy()
        fault(busy[pick % len(busy)])

    def redraw(slow: np.ndarray) -> None:
        for worker, is_slow in enumerate(slow):
            cluster.slow(worker, SLOWDOWN if is_slow else 1)

    if weather == "flaky":
        spells = np.arange(0, until, FLAKY_SPELL)
        events = [(start, partial(redraw, rng.random(size) < FLAKY_CHANCE)) for start in spells]
    else:
        events = {
            "calm": [],
            "slow": [(0.0, partial(cluster.slow, pick % size, SLOWDOWN))],
            "uneven": [(0.0, partial(cluster.slow, (pick + i) % size, 2)) for i in range(size // 2)],
            "freeze": [(moment, partial(strike, cluster.freeze))],
            "kill": [(moment, partial(strike, cluster.kill))],
        }[weather]
    return [*events, (until, cluster.thaw)]
