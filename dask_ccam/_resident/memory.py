"""How much of a worker's memory the steps on resident data may take. These functions only decide.

Dask spills what is stored, but not what a running task holds. So a step is made small beside the limit, a
worker takes only a few at once, and it spills first if it is nearly full.
"""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from dask.utils import format_bytes

from dask_ccam import _tuning as tuning

# Shares of a worker's limit. Dask spills from 0.7 down to 0.6, pauses a worker at 0.8 and ends it at 0.95.
CEILING = 0.8
CALM = 0.6

BLOCK_COPIES = 2  # on a worker that receives a block or a partition, and copies it out of the buffer
CHUNK_COPIES = 3  # on a worker that packs a chunk, and checks that it unpacks


class WorkerMemory(NamedTuple):
    """The bytes of one worker that has a limit."""

    limit: int
    process: int
    unmanaged: int  # what spilling cannot free
    threads: int = 1

    @classmethod
    def of(cls, limit: int, metrics: Mapping[str, Any], threads: int) -> WorkerMemory:
        """From its last heartbeat."""
        process = metrics.get("memory", 0)
        managed = metrics.get("managed_bytes", 0) - metrics.get("spilled_bytes", {}).get("memory", 0)
        return cls(limit, process, max(0, process - managed), threads)

    @property
    def capacity(self) -> float:
        """The room that it would have after spilling everything."""
        return CEILING * self.limit - self.unmanaged


def is_about_to_spill(limit: int, data: float, process: float) -> bool:
    """Redundancy that nobody asked for is given up then. A limit of 0 is none."""
    return limit > 0 and (data > tuning.DATA_PRESSURE * limit or process > tuning.PROCESS_PRESSURE * limit)


def capacity(workers: Collection[WorkerMemory]) -> float:
    """What a step can count on anywhere. Running tasks add to `unmanaged`, so the least of that is taken."""
    if not workers:
        return sys.maxsize
    return CEILING * min(w.limit for w in workers) - min(w.unmanaged for w in workers)


def step_bytes(workers: Collection[WorkerMemory]) -> int:
    if not workers:
        return sys.maxsize
    usual = min(tuning.STEP * w.limit / w.threads for w in workers)
    return int(max(usual / 4, min(usual, capacity(workers) / 2)))


def fits_in_graph(workers: Collection[WorkerMemory], nbytes: int) -> bool:
    """Whether data from the client may travel inside tasks. Those cannot be spilled, but can run again."""
    return not workers or nbytes / len(workers) <= tuning.STEP * min(w.limit for w in workers)


def require_capacity(workers: Collection[WorkerMemory], nbytes: float, step: str, advice: str) -> None:
    if nbytes > (room := capacity(workers)):
        raise MemoryError(
            f"{step} takes {format_bytes(int(nbytes))} on one worker, but one with a memory limit of "
            f"{format_bytes(min(w.limit for w in workers))} has room for {format_bytes(max(0, int(room)))}. "
            f"{advice}, or workers with more memory."
        )


def stripe_copies(k: int, n: int, dtype: np.dtype) -> float:
    """How many times its size a stripe takes on the worker that restores and encodes it."""
    if k == 1:
        return 4  # it is only copied
    widened = 2 if dtype == np.float16 else 1
    return widened * (4 + 2 * n / k)


def parity_bytes(chunk_bytes: int, k: int, parities: int) -> int:
    """To compute parities or rebuild a chunk: k chunks, a joined copy of each, and the results."""
    return chunk_bytes * (2 * k + parities + 1)


def parity_budget(workers: Collection[WorkerMemory]) -> float:
    """For a step on a stripe of the user's own chunks."""
    return min(tuning.PARITY_STEP * w.limit for w in workers) if workers else sys.maxsize


def widest_stripe(workers: Collection[WorkerMemory], chunk_bytes: int, k: int, parities: int) -> int:
    """The most chunks of that size in a stripe, up to k."""
    budget = parity_budget(workers)
    return next((i for i in range(k, 1, -1) if parity_bytes(chunk_bytes, i, parities) <= budget), 1)


def may_join(worker: WorkerMemory, reserved: float, nbytes: float) -> bool:
    """Whether a step may start beside those that have reserved so much. One alone is left to the worker."""
    return not reserved or reserved + nbytes <= min(tuning.STEPS_AT_ONCE * worker.limit, worker.capacity)


def must_make_room(worker: WorkerMemory, nbytes: float) -> bool:
    """Whether the worker has to look before steps of that size. It costs them a round trip."""
    return nbytes > tuning.SMALL_STEP * worker.limit or worker.process + nbytes > CALM * worker.limit
