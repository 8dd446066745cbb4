"""Which of their blocks the workers multiply in one step. These functions only decide.

Any k blocks of a stripe give its product, so a step need not multiply all n. Each worker takes a share of
its blocks that fits its speed (S2C2, arXiv:1904.07098), and the others are kept for when a share is late.
"""

from __future__ import annotations

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from dask_ccam import _tuning as tuning
from dask_ccam._codes.storage_code import StripeCode
from dask_ccam._resident.spec import EncodingView

Bases = dict[int, tuple[StripeCode, list[int]]]  # by stripe, its code and the blocks that decode it


class Holding(NamedTuple):
    """One block of a stripe, on a worker that can multiply it."""

    worker: str
    stripe: int
    block: int
    piece: int | None  # of which it is a plain copy


class Habit:
    """How the last steps of one kind have gone, as their client saw them.

    A worker's rate includes its round trip, so shares that follow the rates come to end together.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self._rates: dict[str, tuple[float, float]] = {}  # blocks a second, and as of when

    def record(self, now: float, worker: str, blocks: int, seconds: float) -> None:
        rate, (before, then) = max(blocks, 0.5) / seconds, self._rates.get(worker, (0.0, -math.inf))
        self._rates[worker] = math.sqrt(rate * before) if now - then < tuning.EVIDENCE_LIFE else rate, now

    def expected(self, worker: str, blocks: int) -> float:
        """The seconds for a share, or 0 if they are not known."""
        return blocks / self._rates[worker][0] if worker in self._rates else 0.0

    def speeds(self, now: float, judged: Mapping[str, float]) -> dict[str, float]:
        """Of the workers that the scheduler has `judged`. It takes many steps to see what one shows."""
        self._rates = {w: each for w, each in self._rates.items() if now - each[1] < tuning.EVIDENCE_LIFE}
        if self.seconds < tuning.LATE_SHARE_FLOOR or not self._rates:
            return dict(judged)
        usual = statistics.median_high(rate for rate, _ in self._rates.values())
        seen = {w: rate / usual for w, (rate, _) in self._rates.items() if w in judged}
        return {
            **judged,
            **{w: 1.0 if speed > tuning.LIKE_PEERS_ABOVE else speed for w, speed in seen.items()},
        }


def first_shares(
    view: EncodingView, codes: Mapping[int, StripeCode], held: Iterable[Holding], speeds: Mapping[str, float]
) -> list[Holding] | None:
    """None if it is better to multiply all blocks at once."""
    stripe_bytes = view.stripe_height * view.shape[1] * view.dtype.itemsize
    if len(codes) < 2 or stripe_bytes < min(code.k for code in codes.values()) * tuning.MIN_BLOCK_BYTES:
        return None
    by_stripe = defaultdict(list)
    for holding in held:
        by_stripe[holding.stripe].append(holding)
    return share_blocks([(code.k, by_stripe[stripe]) for stripe, code in codes.items()], speeds)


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


def lateness(half_done: float | None, estimate: float) -> float:
    """When to stop counting on the shares still out. Half of all had arrived after `half_done` seconds."""
    if half_done is None:
        return tuning.HICCUP + 2 * estimate
    return tuning.LATE_SHARE_FLOOR + tuning.LATE_FACTOR * half_done


def bases_among(
    blocks: Iterable[tuple[int, int]], codes: Mapping[int, StripeCode], plain: bool
) -> Bases | None:
    """Of (stripe, block) pairs. None if some stripe has too few, or with `plain` too few plain ones."""
    indices = defaultdict(list)
    for stripe, index in blocks:
        indices[stripe].append(index)
    bases = {}
    for stripe, code in codes.items():
        if (basis := code.basis(indices[stripe], plain)) is None:
            return None
        bases[stripe] = code, basis
    return bases


def whole_teams(held: Iterable[Holding], partitions: int) -> list[int]:
    """Those that have every partition. Another cannot give the sum, so it is spared the work."""
    return sorted(team for team, count in Counter(h.block for h in held).items() if count == partitions)
