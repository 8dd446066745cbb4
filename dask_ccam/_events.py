"""What a running task and the worker that runs it can tell each other. Off a cluster, nothing."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal


class Cancelled(Exception):
    """Nobody needs the running task's result any more."""


@dataclass
class Watch:
    """One running task, as its worker follows it."""

    cancelled: Callable[[], bool]
    counts: dict[str, int] = field(default_factory=dict)
    # For a task made of parts that other workers can do for it:
    left: Sequence[float] = ()  # the share of each part that it has yet to begin
    promised: frozenset[int] = frozenset()  # the parts to leave until last
    helpers: set[Hashable] = field(default_factory=set)  # the keys of the tasks that do those
    gifts: deque[Any] = field(default_factory=deque)  # their results, as they arrive


watch: ContextVar[Watch | None] = ContextVar("dask_ccam_watch", default=None)


def checkpoint() -> None:
    """Give the thread back if the task has been cancelled. Call it between pieces of a long kernel."""
    if (current := watch.get()) and current.cancelled():
        raise Cancelled


def count(total: Literal["decoded_blocks", "recomputed_blocks"], amount: int = 1) -> None:
    """Add to one of `report()`'s totals, for decoding that the plugin did not start itself."""
    if current := watch.get():
        current.counts[total] = current.counts.get(total, 0) + amount
