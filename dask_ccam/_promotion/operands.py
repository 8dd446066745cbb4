"""Find, in the tasks of a product, a persisted matrix and the thin operand that it is multiplied by."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from dask.typing import Key
from distributed.scheduler import TaskState

from dask_ccam._products.marks import ProductMark, find_product_task
from dask_ccam._products.scheduler.groups import tree_of
from dask_ccam._promotion import policy
from dask_ccam._resident.spec import ChunkGrid


@dataclass(frozen=True)
class ChunkedMatrix:
    """Some chunks, oriented as the left operand of a product in `dtype`. Equal ones share an encoding."""

    keys: tuple[tuple[Key, ...], ...]
    heights: tuple[int, ...]
    inner: int
    transposed: bool  # each chunk is read as its transpose
    dtype: np.dtype

    @property
    def shape(self) -> tuple[int, int]:
        return sum(self.heights), self.inner

    def all_keys(self) -> Iterator[Key]:
        return (key for row in self.keys for key in row)

    def grid(self) -> ChunkGrid:
        """As it is stored. Of the inner chunks, an encoding asks only whether they are empty."""
        inner = (1,) * len(self.keys[0])
        if self.transposed:
            return ChunkGrid(list(zip(*self.keys)), (inner, self.heights))
        return ChunkGrid(self.keys, (self.heights, inner))


@dataclass(eq=False)
class OutputBlock:
    """One block of the product: some rows of the matrix times some chunks of the other operand."""

    tree: list[tuple[TaskState, ProductMark]]  # its tasks, of which the last gives the block
    rows: range
    flip: bool  # the matrix is the right operand, so the block is the transpose of that
    operand: list[Key]
    operand_transposed: bool

    @property
    def target(self) -> TaskState:
        return self.tree[-1][0]


def read_product(
    finals: Sequence[tuple[TaskState, ProductMark]],
) -> tuple[ChunkedMatrix, list[OutputBlock]] | None:
    """None unless one operand is thin, and every task is as it was built."""
    marks = sorted((mark for _, mark in finals), key=lambda mark: mark.block)
    if len(marks[0].block) != 2:
        return None
    sizes = [{mark.block[axis]: mark.shape[axis] for mark in marks} for axis in (0, 1)]
    flip = sum(sizes[1].values()) > sum(sizes[0].values())
    heights = dict(sorted(sizes[flip].items()))
    tops = dict(zip(heights, accumulate(heights.values(), initial=0)))
    keys, blocks, inner = {}, [], 0
    for final, mark in finals:
        tree = tree_of(final, mark)
        panels = [task for ts, part in tree if part.primary and (task := find_product_task(ts.run_spec))]
        fused = any(not part.primary and not ts.dependencies <= dict(tree).keys() for ts, part in tree)
        if fused or not panels or not mark.flops:
            return None
        sides = [[key for panel in panels for key in panel.operand_keys()[side]] for side in (0, 1)]
        first, row = panels[0].mark, mark.block[flip]
        turned = first.transposed != flip, first.transposed_right != flip
        keys[row], inner = tuple(sides[flip]), round(sum(panel.mark.depth for panel in panels))
        rows = range(tops[row], tops[row] + heights[row])
        blocks.append(OutputBlock(tree, rows, flip, sides[not flip], turned[not flip]))
    dtype = marks[0].terms.dtype
    matrix = ChunkedMatrix(
        tuple(keys[row] for row in heights), tuple(heights.values()), inner, turned[flip], dtype
    )
    return (
        (matrix, blocks)
        if policy.is_thin(*matrix.shape, sum(sizes[not flip].values()), dtype.itemsize)
        else None
    )
