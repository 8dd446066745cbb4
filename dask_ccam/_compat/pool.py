"""A worker's pool of threads."""

from __future__ import annotations

from typing import Any

PRIVATE_NAMES = ("concurrent.futures.thread:ThreadPoolExecutor._max_workers",)


def allow_threads(pool: Any, count: int) -> None:
    """It starts one only when a task needs it."""
    pool._max_workers = max(pool._max_workers, count)
