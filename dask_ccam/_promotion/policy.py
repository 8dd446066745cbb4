"""When to code a persisted matrix, and when to give its blocks up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from dask_ccam import _tuning as tuning
from dask_ccam._resident.memory import is_about_to_spill

MIN_WORKERS = 3  # on two, a code is a copy

RESIDUES = 1.1  # what exact storage adds to the blocks
ENCODING_STRIPES = 4  # that a worker holds while it encodes one


class Memory(NamedTuple):
    """The bytes of one worker. A limit of 0 is none."""

    limit: int
    data: int
    process: int


class Tally(NamedTuple):
    """The seconds of a cluster's finished tasks."""

    thin: float  # in products that a promotion would take over
    total: float


def is_worth_it(uses: Sequence[Tally]) -> bool:
    """Not if the loop spends its time on other work, which a straggler would hold up all the same."""
    thin, total = uses[-1].thin - uses[0].thin, uses[-1].total - uses[0].total
    return len(uses) >= tuning.PROMOTE_AFTER and thin >= tuning.PROMOTED_SHARE * total


def is_thin(rows: int, inner: int, width: int, itemsize: int) -> bool:
    """Whether the other operand, of `inner` x `width`, suits a matrix of `rows` x `inner`."""
    return (
        tuning.THINNESS * width <= min(rows, inner) and inner * width * itemsize <= tuning.MAX_OPERAND_BYTES
    )


def has_room(workers: Sequence[Memory], nbytes: int, stripe_bytes: int, k: int, n: int) -> bool:
    more = RESIDUES * nbytes * n / k / len(workers) + ENCODING_STRIPES * stripe_bytes
    fits = all(
        not worker.limit or worker.data + more <= tuning.PROMOTION_ROOM * worker.limit for worker in workers
    )
    return fits and not is_pressed(workers)


def is_pressed(workers: Sequence[Memory]) -> bool:
    return any(is_about_to_spill(*worker) for worker in workers)
