"""What a running task and the worker that runs it can tell each other. Off a cluster, nothing."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol


class Cancelled(Exception):
    """Nobody needs the running task's result any more."""


class Listener(Protocol):
    """How a running task keeps in touch with its feature on the scheduler. The event loop calls it."""

    def status(self) -> Any:
        """What each pulse says of the task."""

    def told(self, message: Any) -> None:
        """The scheduler has sent the task a message."""

    def fetched(self, values: Mapping[Any, Any]) -> None:
        """The worker has fetched these results, by their keys."""


@dataclass
class Watch:
    """One running task, as its worker follows it."""

    cancelled: Callable[[], bool]
    counts: dict[str, int] = field(default_factory=dict)
    listener: Listener | None = None  # the task's own, if it sets one
    steered: bool = False  # that has been told something


watch: ContextVar[Watch | None] = ContextVar("dask_ccam_watch", default=None)


def checkpoint() -> None:
    """Give the thread back if the task has been cancelled. Call it between pieces of a long kernel."""
    if (current := watch.get()) and current.cancelled():
        raise Cancelled


def count(total: Literal["decoded_blocks", "recomputed_blocks"], amount: int = 1) -> None:
    """Add to one of `report()`'s totals, for decoding that the plugin did not start itself."""
    if current := watch.get():
        current.counts[total] = current.counts.get(total, 0) + amount
