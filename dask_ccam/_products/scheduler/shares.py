"""How many strips of a running panel each idle worker should take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from dask_ccam import _tuning as tuning


class Volunteer(NamedTuple):
    """An idle worker, as one panel sees it."""

    delay: float  # seconds to fetch the inputs that it lacks
    strip_seconds: float  # to compute one strip and deliver it


def shares(left: Sequence[float], volunteers: Sequence[Volunteer], panel_seconds: float) -> list[int]:
    """For each volunteer, a number of strips off the end, so that all finish at about the same time.

    `left` has the seconds that the owner still needs for each strip. A volunteer starts a strip afresh.
    """
    counts, kept, helped_by = [0] * len(volunteers), list(left), 0.0
    while volunteers and kept and kept[-1] > 0:
        finish, index = min(
            (v.delay + (counts[i] + 1) * v.strip_seconds, i) for i, v in enumerate(volunteers)
        )
        if finish >= sum(kept):
            break
        counts[index] += 1
        helped_by = finish
        kept.pop()
    gain = sum(left) - max(sum(kept), helped_by)
    return (
        counts if gain > max(tuning.HELP_FLOOR, tuning.HELP_GAIN * panel_seconds) else [0] * len(volunteers)
    )
