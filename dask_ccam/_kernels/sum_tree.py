"""The fixed order in which the results of many tasks are added, a few at a time."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any


def sum_tree(
    leaves: Sequence[Any], root: Any, prefix: tuple, fan_in: int = 4
) -> Iterator[tuple[Any, list[Any], int]]:
    """Each sum's key, the keys of its terms and the index of its first leaf. Inner keys extend `prefix`."""
    level = list(enumerate(leaves))
    for height in count(1):
        if len(level) <= fan_in:
            break
        batches, level = [level[i : i + fan_in] for i in range(0, len(level), fan_in)], []
        for batch in batches:
            first, key = batch[0]
            if len(batch) > 1:
                key = (*prefix, height, len(level))
                yield key, [term for _, term in batch], first
            level.append((first, key))
    yield root, [term for _, term in level], 0
