"""The one clock and the one source of ids. A run can be replayed by replacing `source` and `uuid4`."""

from __future__ import annotations

from typing import Any
from uuid import uuid4

from distributed import metrics

source: Any = metrics  # Dask's clocks are finer than the standard ones on Windows


def monotonic() -> float:
    return source.monotonic()


def time() -> float:
    return source.time()


def process_time() -> float:
    return source.process_time()


def thread_time() -> float:
    return source.thread_time()


def new_id() -> str:
    """32 hexadecimal digits that are never given out twice."""
    return uuid4().hex
