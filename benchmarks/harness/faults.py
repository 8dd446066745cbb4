"""Faults that strike by the clock."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator

Fault = tuple[float, Callable[[], None]]  # seconds from now, and what happens then


@contextlib.contextmanager
def scheduled(faults: list[Fault]) -> Iterator[None]:
    """Bring on each fault at its time while the block runs."""
    timers = [threading.Timer(delay, action) for delay, action in faults]
    for timer in timers:
        timer.start()
    try:
        yield
    finally:
        for timer in timers:
            timer.cancel()
            timer.join()
