"""When a race can do without a straggler."""

from dask_ccam import _tuning as tuning


def seconds_left(seconds: float, elapsed: float) -> float:
    """Of a running block that should take `seconds`. One that is well over will go on for as long again."""
    return max(seconds - elapsed, elapsed - seconds - tuning.LATE_FLOOR, 0.0)


def parity_covers(k: int, dependable_blocks: int) -> bool:
    """Whether a group will reach k without the straggler, so that a second copy would only compete."""
    return dependable_blocks >= k
