"""When to code a persisted matrix, and when to give its blocks up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

MIN_USES = 3
MIN_WORKERS = 3  # on two, a code is a copy
# Every worker gets the whole other operand, and the result moves once more, so both must be small.
THINNESS = 32
MAX_OPERAND_BYTES = 64 * 2**20

# Shares of a worker's memory limit. Dask starts to spill at 0.6 of data, or 0.7 of process memory.
ROOM = 0.45
PRESSURE = 0.55
PROCESS_PRESSURE = 0.65
RESIDUES = 1.1  # what exact storage adds to the blocks
ENCODING_STRIPES = 4  # that a worker holds while it encodes one


class Memory(NamedTuple):
    """The bytes of one worker. A limit of 0 is none."""

    limit: int
    data: int
    process: int


def is_thin(rows: int, inner: int, width: int, itemsize: int) -> bool:
    """Whether the other operand, of `inner` x `width`, suits a matrix of `rows` x `inner`."""
    return THINNESS * width <= min(rows, inner) and inner * width * itemsize <= MAX_OPERAND_BYTES


def has_room(workers: Sequence[Memory], nbytes: int, stripe_bytes: int, k: int, n: int) -> bool:
    more = RESIDUES * nbytes * n / k / len(workers) + ENCODING_STRIPES * stripe_bytes
    fits = all(not worker.limit or worker.data + more <= ROOM * worker.limit for worker in workers)
    return fits and not is_pressed(workers)


def is_pressed(workers: Sequence[Memory]) -> bool:
    return any(
        worker.data > PRESSURE * worker.limit or worker.process > PROCESS_PRESSURE * worker.limit
        for worker in workers
        if worker.limit
    )
