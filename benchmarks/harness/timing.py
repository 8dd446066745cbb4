"""How two things are timed side by side."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable


def seconds(job: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    job(*arguments)
    return time.perf_counter() - start


def side_by_side(*jobs: Callable[[], object], repeats: int) -> list[float]:
    """Each job's median time. They take turns, because a machine's speed drifts."""
    rounds = [[seconds(job) for job in jobs] for _ in range(repeats)]
    return [statistics.median(times) for times in zip(*rounds)]
