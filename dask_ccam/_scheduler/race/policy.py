"""When a race can do without a straggler."""


def parity_covers(k: int, dependable_blocks: int) -> bool:
    """Whether a group will reach k without the straggler, so that a second copy would only compete."""
    return dependable_blocks >= k
