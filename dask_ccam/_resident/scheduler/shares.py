"""Which of their blocks the workers multiply in one step. These functions only decide.

Any k blocks of a stripe give its product, so a step need not multiply all n. Each worker takes a share of
its blocks that fits its speed (S2C2, arXiv:1904.07098), and the others are kept for when a share is late.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from dask_ccam import _tuning as tuning


class Holding(NamedTuple):
    """One block of a stripe, on a worker that can multiply it."""

    worker: str
    stripe: int
    block: int
    piece: int | None  # of which it is a plain copy


def share_blocks(
    stripes: Sequence[tuple[int, Sequence[Holding]]], speeds: Mapping[str, float]
) -> list[Holding] | None:
    """k blocks of each stripe, which comes with its k. None if the workers with a speed have too few."""
    mixed = _deal(stripes, speeds)
    plain = _deal([(k, [h for h in held if h.piece is not None]) for k, held in stripes], speeds)
    if mixed and plain and _finish(plain, speeds) <= tuning.PLAIN_PREFERENCE * _finish(mixed, speeds):
        return plain
    return mixed


def _deal(
    stripes: Sequence[tuple[int, Sequence[Holding]]], speeds: Mapping[str, float]
) -> list[Holding] | None:
    loads, dealt = Counter[str](), []
    for k, held in stripes:
        left = [holding for holding in held if speeds.get(holding.worker)]
        for _ in range(k):
            if not left:
                return None
            best = min(left, key=lambda h: ((loads[h.worker] + 1) / speeds[h.worker], h.piece is None))
            loads[best.worker] += 1
            dealt.append(best)
            left = [h for h in left if h is not best and (h.piece is None or h.piece != best.piece)]
    return dealt


def _finish(dealt: Sequence[Holding], speeds: Mapping[str, float]) -> float:
    return max(count / speeds[worker] for worker, count in Counter(h.worker for h in dealt).items())


def is_late(elapsed: float, half_done: float | None, estimate: float) -> bool:
    """Whether to stop counting on the shares still out. Half of all had arrived after `half_done` seconds."""
    if half_done is None:
        return elapsed > tuning.HICCUP + 2 * estimate
    return elapsed > tuning.LATE_SHARE_FLOOR + tuning.LATE_FACTOR * half_done
