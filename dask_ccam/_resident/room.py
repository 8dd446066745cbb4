"""What a worker runs before a step on resident data that may not fit."""

from __future__ import annotations

from typing import Any

from dask.utils import format_bytes
from distributed import get_worker

from dask_ccam._compat.spilling import memory_limit, spill_down_to
from dask_ccam._resident.memory import CEILING


def make_room(nbytes: int, others: int) -> str:
    """Spill for a step of that size, and as far as possible for the others that are under way.

    Returns the worker's address.
    """
    worker = get_worker()
    if limit := memory_limit(worker):
        process = spill_down_to(worker, CEILING * limit - nbytes - others)
        if process + nbytes > CEILING * limit:
            raise MemoryError(
                f"a step on resident data takes {format_bytes(nbytes)} on the worker {worker.address}, which "
                f"holds {format_bytes(process)} that it cannot spill, and has a memory limit of "
                f"{format_bytes(limit)}"
            )
    return worker.address


def after(rooms: list[str], value: Any) -> Any:
    return value
