"""Which of the output blocks that a job needs are coded together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

Block = tuple[int, ...]


def rectangles(blocks: Iterable[Block], group_shape: tuple[int, int]) -> list[list[list[Block]]]:
    """Split blocks into groups, as rows of blocks. A slice may have left only part of a planned group."""
    columns_of: defaultdict[tuple[Block, int, int], list[int]] = defaultdict(list)
    for *stack, i, j in sorted(blocks):
        columns_of[tuple(stack), i, j // group_shape[1]].append(j)
    groups: defaultdict[tuple[Block, int, Block], list[list[Block]]] = defaultdict(list)
    for (head, i, _), columns in columns_of.items():
        groups[head, i // group_shape[0], tuple(columns)].append([(*head, i, j) for j in columns])
    return list(groups.values())
