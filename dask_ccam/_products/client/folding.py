"""Chunk-for-chunk layers that turn any operand into a stack of matrices, and the result back."""

from __future__ import annotations

import itertools
import math
from bisect import bisect_right
from collections.abc import Iterable, Mapping

from dask.tokenize import tokenize

from dask_ccam._compat.task_spec import Task, TaskRef
from dask_ccam._products import worker as chunk_functions
from dask_ccam._products.client.lazy_layer import LazyLayer, Tasks
from dask_ccam._products.client.product import Block, Chunks, Operand

Groups = tuple[tuple[int, ...], ...]


class FoldLayer(LazyLayer):
    """`source`, cut into the finer `chunks`, with each group of axes merged into one.

    A merged axis lists its chunks in row-major order, and an empty group gives an axis of length 1.
    """

    def __init__(self, source: Operand, chunks: Chunks, groups: Groups) -> None:
        self.source, self.chunks, self.groups = source, chunks, groups
        name = f"ccam-fold-{tokenize(source, chunks, groups)}"
        merged = tuple(
            tuple(map(math.prod, itertools.product(*(chunks[axis] for axis in group)))) for group in groups
        )
        self.operand = Operand(name, merged, source.dtype, source.kind)
        super().__init__(name, tuple(map(len, merged)))

    def reading(self, names: Mapping[str, str]) -> FoldLayer:
        return FoldLayer(self.source.renamed(names), self.chunks, self.groups)

    def tasks_for(self, blocks: Iterable[Block]) -> Tasks:
        pieces = list(map(_pieces, self.source.chunks, self.chunks))
        order = [axis for group in self.groups for axis in group]
        indices = [
            list(itertools.product(*(range(len(pieces[axis])) for axis in group))) for group in self.groups
        ]
        tasks: Tasks = {}
        for block in blocks:
            index = dict(zip(order, itertools.chain(*(axis[i] for axis, i in zip(indices, block)))))
            source, piece = zip(*(pieces[axis][index[axis]] for axis in range(self.source.ndim)))
            key = self.key(block)
            whole = all(part == slice(None) for part in piece)
            chunk = TaskRef((self.source.name, *source))
            tasks[key] = Task(key, chunk_functions.fold, chunk, None if whole else piece, self.groups)
        return tasks


class UnfoldLayer(LazyLayer):
    """The array of these `chunks` that the array named `source` holds with each group of axes merged."""

    def __init__(self, source: str, chunks: Chunks, groups: Groups) -> None:
        self.source, self.chunks, self.groups = source, chunks, groups
        super().__init__(f"ccam-unfold-{tokenize(source, chunks, groups)}", tuple(map(len, chunks)))

    def reading(self, names: Mapping[str, str]) -> UnfoldLayer:
        return UnfoldLayer(names.get(self.source, self.source), self.chunks, self.groups)

    def tasks_for(self, blocks: Iterable[Block]) -> Tasks:
        merged = [axis for group in self.groups for axis in group]
        order = tuple(map(merged.index, range(len(merged))))
        tasks: Tasks = {}
        for block in blocks:
            key = self.key(block)
            source = TaskRef((self.source, *(self._flat_index(block, group) for group in self.groups)))
            lengths = (tuple(self.chunks[axis][block[axis]] for axis in group) for group in self.groups)
            splits = tuple(None if len(split) == 1 else split for split in lengths)
            tasks[key] = Task(key, chunk_functions.unfold, source, splits, order)
        return tasks

    def _flat_index(self, block: Block, group: tuple[int, ...]) -> int:
        flat = 0
        for axis in group:
            flat = flat * self.grid[axis] + block[axis]
        return flat


def _pieces(coarse: tuple[int, ...], fine: tuple[int, ...]) -> list[tuple[int, slice]]:
    """For each fine chunk, the coarse one that holds it, and where."""
    if coarse == fine or math.isnan(sum(coarse)):
        return [(index, slice(None)) for index in range(len(coarse))]
    offsets = [0, *itertools.accumulate(coarse)]
    pieces = []
    for start, length in zip([0, *itertools.accumulate(fine)], fine):
        index = min(bisect_right(offsets, start), len(coarse)) - 1
        start -= offsets[index]
        pieces.append((index, slice(None) if length == coarse[index] else slice(start, start + length)))
    return pieces
