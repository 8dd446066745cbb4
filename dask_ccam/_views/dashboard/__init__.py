"""Show a plugin's snapshots on the scheduler's HTTP server: a page, JSON and Prometheus metrics."""

from __future__ import annotations

import logging
from collections.abc import Callable
from importlib import import_module
from typing import TYPE_CHECKING

from dask_ccam._compat.http import dask_bokeh_app

if TYPE_CHECKING:
    from distributed import Scheduler

    from dask_ccam._protocol.snapshot import Snapshot

logger = logging.getLogger(__name__)


def attach(scheduler: Scheduler, snapshot: Callable[[], Snapshot]) -> Callable[[], None]:
    """Start serving, and return the function that stops it. Neither raises: a view is never worth a job."""
    undo: list[Callable[[], None]] = []
    for part in ("json_route", "metrics", "page"):
        try:
            if part != "page" or dask_bokeh_app(scheduler) is not None:  # or Bokeh is not even imported
                undo.append(import_module(f"{__name__}.{part}").serve(scheduler, snapshot))
        except Exception:
            logger.warning("dask_ccam goes on without this part of its dashboard: %s", part, exc_info=True)

    def detach() -> None:
        while undo:
            try:
                undo.pop()()
            except Exception:
                logger.warning("dask_ccam could not remove a part of its dashboard", exc_info=True)

    return detach
