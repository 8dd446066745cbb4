"""In what order a large product runs, and what stays in memory meanwhile."""

from __future__ import annotations

import math
from typing import Literal

from dask_ccam import _tuning as tuning

Sweep = Literal["inner", "rows", "columns"]

# About how many partial sums of a block are alive at once in its tree.
LIVE_PARTIAL_SUMS = 4


def sweep(height: float, width: float, inner: float) -> Sweep:
    """The axis to go along once.

    Along the inner axis all partial sums stay in memory; along the rows the right operand does, and
    along the columns the left one.
    """
    if LIVE_PARTIAL_SUMS * height * width <= min(height, width) * inner:
        return "inner"
    return "rows" if height >= width else "columns"


def worth_streaming(panels: int, panel_bytes: float, threads: int) -> bool:
    """Whether to hand panels out as threads come free, so that workers fetch only what they need next."""
    return panels > tuning.MIN_WAVES * threads and panel_bytes >= tuning.MIN_PANEL_BYTES


def copies(workers: int, panels_per_step: int) -> int:
    """How many workers need each chunk of the operand that stays, if all are to have work."""
    return max(1, math.ceil(workers / panels_per_step))
