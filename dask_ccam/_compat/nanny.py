"""What a nanny knows of its worker's end, and which process a signal is meant for."""

from __future__ import annotations

import signal
from collections.abc import Callable
from typing import Any

from distributed import Nanny, Scheduler

from dask_ccam._compat.patches import Patches

PRIVATE_NAMES = (
    "distributed._signals:wait_for_signals",
    "distributed.nanny:Nanny._on_worker_exit(exitcode)",
    "distributed.scheduler:Scheduler._instances",
    "distributed.worker_memory:NannyMemoryManager._last_terminated_pid",
)


def watch_exits(nanny: Nanny, patches: Patches, on_exit: Callable[[int], None]) -> None:
    by_dask = nanny._on_worker_exit

    async def watched(exitcode: int) -> None:
        on_exit(exitcode)
        await by_dask(exitcode)

    patches.set(nanny, "_on_worker_exit", watched)


def was_ended_for_memory(nanny: Nanny, pid: int) -> bool:
    return nanny.memory_manager._last_terminated_pid == pid


def only_ends_workers(handler: Any) -> bool:
    """Whether this handler of SIGTERM is nobody's own, in a process that has no scheduler."""
    of_dask = getattr(handler, "__module__", "") == "distributed._signals"
    return (handler == signal.SIG_DFL or of_dask) and not Scheduler._instances
