"""A worker's memory and its spill buffer."""

from __future__ import annotations

import asyncio
from typing import Any

from distributed import Worker

PRIVATE_NAMES = (
    "distributed.spill:ManualEvictProto.evict",
    "distributed.spill:ManualEvictProto.fast",
    "distributed.system_monitor:SystemMonitor.get_process_memory",
    "distributed.worker_memory:WorkerMemoryManager.memory_limit",
)

_PATIENCE = 60.0  # for one key; the event loop of a closing worker never answers


def memory_limit(worker: Worker) -> int:
    return worker.memory_manager.memory_limit or 0


def is_over_its_limit(worker: Worker) -> bool:
    """Or nearly. Its nanny ends it at 95%."""
    return 0 < 0.9 * memory_limit(worker) < worker.monitor.get_process_memory()


def spill_down_to(worker: Worker, nbytes: float) -> int:
    """Spill until the process is no larger, or nothing more can go. Returns its size."""
    data: Any = worker.data
    loop: Any = worker.loop

    async def evict() -> bool:
        return bool(getattr(data, "fast", None)) and data.evict() != -1

    while (process := worker.monitor.get_process_memory()) > nbytes:
        # On the event loop, where Dask evicts too.
        if not asyncio.run_coroutine_threadsafe(evict(), loop.asyncio_loop).result(_PATIENCE):
            break
    return process
