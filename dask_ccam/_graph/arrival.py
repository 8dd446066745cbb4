"""Let a scheduler know that a product has reached it.

A product can be built before its client exists, and an async client cannot wait for the plugin while
it builds one. Unpickling is the one moment that is sure to come before the tasks start.
"""

from __future__ import annotations

import asyncio
import importlib
import logging
import sys

logger = logging.getLogger(__name__)


def announce() -> None:
    module = sys.modules.get("distributed.scheduler")
    for scheduler in list(getattr(getattr(module, "Scheduler", None), "_instances", ())):
        if not getattr(scheduler, "_active_graph_updates", 0) or "ccam" in scheduler.plugins:
            continue
        try:
            if asyncio._get_running_loop() is scheduler.loop.asyncio_loop:
                # By name, because this is the one call that goes up through the layers.
                importlib.import_module("dask_ccam._api.install").product_arrived(scheduler)
        except Exception:
            logger.exception("dask_ccam's plugin could not be installed; the product runs as plain Dask")
