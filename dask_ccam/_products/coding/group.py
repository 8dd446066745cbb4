"""A rectangle of output blocks that is coded together, read back from the tasks that compute them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import ceil, prod

from dask.typing import Key

from dask_ccam._products.marks import ProductTask, ProductTerms

# A parity reads a chunk from every row and column. It takes a whole panel at once if that stays within
# this size or the size of a plain panel's inputs, and otherwise a shorter run.
RUN_BYTES = 2**25


@dataclass(frozen=True)
class Run:
    """The inner chunks that one task covers."""

    chunks: slice  # of the group's lists
    inner: int  # the index of the first in the product
    length: float  # elements along the inner axis


@dataclass(frozen=True)
class Group:
    """The keys and sizes of the blocks that are coded together, and of their inputs."""

    terms: ProductTerms
    targets: tuple[Key, ...]  # in row-major order
    blocks: tuple[tuple[int, ...], ...]  # the targets' indices in the product
    left: tuple[tuple[Key, ...], ...]  # [row][inner chunk]
    right: tuple[tuple[Key, ...], ...]  # [column][inner chunk]
    stack: tuple[int, ...]
    heights: tuple[int, ...]
    widths: tuple[int, ...]
    runs: tuple[Run, ...]
    transposed: tuple[bool, bool]  # the left chunks, the right chunks


def group_from_tasks(
    terms: ProductTerms, targets: Sequence[Sequence[Key]], panels: Sequence[Sequence[Sequence[ProductTask]]]
) -> Group:
    """`targets[r][c]` is the key of a finished block, and `panels[r][c]` its panels in inner order."""
    if not targets or not targets[0] or any(len(row) != len(targets[0]) for row in (*targets, *panels)):
        raise ValueError("a group is a rectangle of at least one block")
    left = tuple(tuple(key for task in row[0] for key in task.operand_keys()[0]) for row in panels)
    right = tuple(tuple(key for task in block for key in task.operand_keys()[1]) for block in panels[0])
    if len({len(keys) for keys in (*left, *right)}) > 1:
        raise ValueError("the blocks of a group must cover the same inner chunks")
    first = panels[0][0][0].mark
    heights = tuple(row[0][0].mark.shape[-2] for row in panels)
    widths = tuple(block[0].mark.shape[-1] for block in panels[0])
    largest = panels[heights.index(max(heights))][widths.index(max(widths))]
    return Group(
        terms,
        tuple(key for row in targets for key in row),
        tuple(block[0].mark.block for row in panels for block in row),
        left,
        right,
        first.shape[:-2],
        heights,
        widths,
        _runs(largest, sum(heights) + sum(widths)),
        (first.transposed, first.transposed_right),
    )


def _runs(panels: Sequence[ProductTask], lines: int) -> tuple[Run, ...]:
    """Cut one block's panels into runs for a task that reads `lines` rows and columns."""
    runs, offset = [], 0
    for panel in panels:
        mark, chunks = panel.mark, len(panel.operand_keys()[0])
        line_bytes = mark.depth * prod(mark.shape[:-2]) * mark.terms.dtype.itemsize
        budget = max(RUN_BYTES, mark.input_bytes)
        pieces = min(chunks, max(1, ceil(line_bytes * lines / budget)))
        for start, stop in pairwise(chunks * i // pieces for i in range(pieces + 1)):
            share = mark.depth * (stop - start) / chunks
            runs.append(Run(slice(offset + start, offset + stop), mark.inner + start, share))
        offset += chunks
    return tuple(runs)
