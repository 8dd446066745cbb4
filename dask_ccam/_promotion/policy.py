"""When to code a persisted matrix, when to give its blocks up, and which of a product's to decode."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

MIN_USES = 3
MIN_WORKERS = 3  # on two, a code is a copy
# Every worker gets the whole other operand, which must therefore be small beside its part of the matrix.
THINNESS = 8
MAX_OPERAND_BYTES = 64 * 2**20

# Shares of a worker's memory limit. Dask starts to spill at 0.6 of data, or 0.7 of process memory.
ROOM = 0.45
PRESSURE = 0.55
PROCESS_PRESSURE = 0.65
RESIDUES = 1.1  # what exact storage adds to the blocks
ENCODING_STRIPES = 4  # that a worker holds while it encodes one

OVERLOAD = 1.4
MIN_GAIN = 0.01  # seconds; a race has its own tasks to pay for

B = TypeVar("B", bound=Hashable)


class Memory(NamedTuple):
    """The bytes of one worker. A limit of 0 is none."""

    limit: int
    data: int
    process: int


def is_thin(rows: int, inner: int, width: int, itemsize: int) -> bool:
    """Whether the other operand, of `inner` x `width`, suits a matrix of `rows` x `inner`."""
    return THINNESS * width <= rows and inner * width * itemsize <= MAX_OPERAND_BYTES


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


def blocks_to_decode(work: Mapping[B, Sequence[tuple[str, float]]], speeds: Mapping[str, float]) -> list[B]:
    """Those whose plain tasks would hold the product up.

    Each block comes with the worker and the seconds of its plain tasks. A worker with no speed is unfit.
    """
    tasks = [seconds for parts in work.values() for _, seconds in parts]
    even = max(sum(tasks) / (sum(speeds.values()) or 1), *tasks)
    deadline = max(OVERLOAD * even, even + MIN_GAIN)
    loads, late = defaultdict[str, float](float), []
    for block, parts in work.items():
        for worker, seconds in parts:
            loads[worker] += seconds
        if any(loads[worker] > deadline * speeds.get(worker, 0.0) for worker, _ in parts):
            late.append(block)
            for worker, seconds in parts:
                loads[worker] -= seconds
    return late
