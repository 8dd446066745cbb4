"""How many parities a group gets under `redundancy="auto"`."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from dask_ccam import _tuning as tuning
from dask_ccam._scheduler.health.frequency import PRIOR_PROGRESS

DETECTION = 0.4  # seconds until a straggler is suspected
COMBINE_RATE = 4e9  # bytes a second through the encoder and the guard
# One element's way through those takes as long as this many of a product's operations. They are bound
# by memory, except in long doubles, where the product is slow as well.
COMBINE_FLOPS = 100
LONG_DOUBLE_COMBINE_FLOPS = 30
DECODE_SPEEDUP = 2.0  # a decode checks only its result, and an encode all its inputs


@dataclass(frozen=True)
class Situation:
    """A group that is about to start. Times are those of a typical worker."""

    rows: int
    columns: int
    block_seconds: float
    input_bytes: float  # that one plain block reads
    block_bytes: float
    bandwidth: float
    threads: int  # on healthy workers
    other_tasks: int  # unfinished product tasks, the group's own included, and others' running tasks
    chance: float  # that a block meets a straggler
    recomputable: bool = True
    panels: int = 1  # tasks per block
    detection: float = DETECTION
    progress: float = PRIOR_PROGRESS  # the share of a task that is done when a fault strikes
    combine_rate: float = COMBINE_RATE


@dataclass(frozen=True)
class Choice:
    """How many parities a group gets, and why."""

    parities: int
    reason: str


def _at_most(losses: int, blocks: int, chance: float) -> float:
    return sum(math.comb(blocks, x) * chance**x * (1 - chance) ** (blocks - x) for x in range(losses + 1))


def combine_rate(flops_per_second: float, dtype: np.dtype) -> float:
    """Bytes a second that a worker encodes, judged by how fast it multiplies."""
    flops = LONG_DOUBLE_COMBINE_FLOPS if dtype.char in "gG" else COMBINE_FLOPS
    return max(1.0, flops_per_second) / flops * dtype.itemsize


def _handling(s: Situation, nbytes: float, speedup: float = 1.0) -> float:
    return nbytes / s.bandwidth + nbytes / s.combine_rate / speedup


def _parity_input_bytes(s: Situation) -> float:
    return s.input_bytes * (s.rows + s.columns) / 2


def decode_delay(s: Situation) -> float:
    """How much later than the plain blocks a lost one is ready by way of a parity."""
    encoding = _handling(s, _parity_input_bytes(s)) - s.input_bytes / s.bandwidth
    return encoding / s.panels + _handling(s, (s.rows * s.columns - 1) * s.block_bytes, DECODE_SPEEDUP)


def rescue_delay(s: Situation) -> float:
    """The same by way of a second copy."""
    task = s.block_seconds / s.panels
    if not s.recomputable:
        return s.detection + tuning.STRANDED_BLOCKS * task
    start = s.progress * task + s.detection
    if s.chance >= tuning.STORMY_CHANCE:
        start = min(start, tuning.LATE_FACTOR * task)
    return start + s.input_bytes / s.panels / s.bandwidth


def expected_delay(s: Situation, parities: int) -> float:
    """Seconds that stragglers and this many parities are expected to add to the job."""
    k = s.rows * s.columns
    calm = _at_most(0, k, s.chance)
    covered = max(calm, _at_most(parities, k + parities, s.chance))
    delay = (covered - calm) * min(decode_delay(s), rescue_delay(s)) + (1 - covered) * rescue_delay(s)
    # While there is other work, a rescue overlaps with it; only the last wave holds the job up.
    if s.recomputable:
        delay *= min(1.0, s.threads / max(1, s.other_tasks)) ** 2
    idle = max(0, s.threads - s.other_tasks) // s.panels
    serving = parities * _parity_input_bytes(s) / s.bandwidth / min(s.threads, s.rows + s.columns)
    displacing = max(0, parities - idle) * (s.block_seconds + _handling(s, _parity_input_bytes(s)))
    waves = max(1.0, s.other_tasks / s.threads)
    # In a short job a parity without a thread is a wave of its own; in a long one it is spread thin.
    return delay + serving + displacing / min(s.threads, waves * s.panels)


def choose_redundancy(s: Situation) -> Choice:
    margin = tuning.PARITY_OVERHEAD + tuning.PARITY_GAIN * s.block_seconds / s.panels
    parities = min(range(tuning.MAX_PARITIES + 1), key=lambda r: expected_delay(s, r) + r * margin)
    odds = f"{s.chance:.1%} of blocks meet a straggler"
    if parities:
        if not s.recomputable:
            return Choice(parities, f"the inputs cannot be recomputed, and {odds}")
        where = "threads would idle" if s.threads > s.other_tasks else "waiting costs more than parity"
        return Choice(parities, f"{where}, and {odds}")
    if s.threads <= s.other_tasks:
        return Choice(0, "every thread has other work, so rescue alone is cheaper")
    if s.chance >= tuning.STORMY_CHANCE:
        return Choice(0, f"{odds}, so a late block gets a second copy at once; parity would not pay")
    if decode_delay(s) >= rescue_delay(s):
        return Choice(0, "the blocks are light for their bytes, so a second copy beats decoding")
    return Choice(0, f"parity would not pay while {odds}")
