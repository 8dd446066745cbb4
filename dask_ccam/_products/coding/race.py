"""The tasks behind a group's coded blocks.

A parity encodes and multiplies in one task, since every hop and every moved chunk makes it later than
the plain blocks. A long inner axis is cut into runs, whose parts add up in a fixed tree. The parts of a
floating-point parity must agree on their scales, which a small task chooses from the axis's start.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from math import prod
from types import MappingProxyType
from typing import Any

from dask.typing import Key

from dask_ccam._codes import blocks as arithmetic
from dask_ccam._codes.scheme import Scheme
from dask_ccam._compat.task_spec import GraphNode, List, TaskRef
from dask_ccam._kernels.sum_tree import sum_tree
from dask_ccam._products.coding.group import Group, Run
from dask_ccam._products.marks import ProductMark, ProductTask
from dask_ccam._protocol.race import Race

_SAMPLE_LENGTH = 32  # inner elements; the sizes of fewer say too little about a whole row


def refs(keys: Iterable[Key]) -> List:
    return List(*[TaskRef(key) for key in keys])


class CodedRace(Race):
    """The parities of one group."""

    def __init__(
        self,
        group: Group,
        redundancy: int,
        name: str,
        recipes: Mapping[Key, GraphNode] = MappingProxyType({}),
    ) -> None:
        """An input with one of the `recipes` is made by each task that needs it, and not fetched."""
        self.group, self._name, self._recipes = group, name, recipes
        inner = 2 * sum(run.length for run in group.runs)  # the lengths are estimates
        terms = group.terms
        self.scheme = Scheme(
            terms.code, group.heights, group.widths, redundancy, terms.dtype, inner, group.transposed
        )
        self.k = self.scheme.k
        self.targets = group.targets
        self._first_side_block = self.k if self.scheme.uses_targets else 0
        self.blocks = (
            *self.targets[: self._first_side_block],
            *(self._key(block) for block in range(self._first_side_block, self.scheme.n)),
        )

    def tasks(self) -> Mapping[Key, GraphNode]:
        return self._tasks

    def original(self, block: int) -> int:
        plain = self.scheme.plain(block)
        return block if plain is None else plain

    def decode(self, key: Key, target: int, arrived: Sequence[int]) -> GraphNode | None:
        chosen = self.scheme.choose(target, arrived)
        if chosen is None:
            return None
        blocks = refs(self.blocks[block] for block in chosen)
        shape = (*self.group.stack, *self.scheme.shape_of(target))
        flops = 2.0 * len(chosen) * prod(shape)
        mark = ProductMark(self.group.terms, "decode", self.group.blocks[target], shape, flops)
        return ProductTask.of(key, mark, arithmetic.decode, self.scheme, target, chosen, blocks)

    @cached_property
    def _tasks(self) -> dict[Key, GraphNode]:
        side_blocks = range(self._first_side_block, self.scheme.n)
        return {task.key: task for block in side_blocks for task in self._block_tasks(block)}

    def _key(self, block: int, stage: str = "", *index: int) -> tuple[Any, ...]:
        kind = "parity" if self.scheme.plain(block) is None else "copy"
        return (f"ccam-{kind}{stage}-{self._name}", block - self._first_side_block, *index)

    def _mark(self, role: str, block: int, flops_per_element: float, inner: int) -> ProductMark:
        shape = (*self.group.stack, *self.scheme.shape(block))
        index = self.group.blocks[self.scheme.plain(block) or 0]
        return ProductMark(self.group.terms, role, index, shape, flops_per_element * prod(shape), inner=inner)

    def _operands(self, block: int, run: Run) -> tuple[List, List]:
        left, right = self.group.left, self.group.right
        if (target := self.scheme.plain(block)) is not None:
            row, column = divmod(target, len(right))
            left, right = (left[row],), (right[column],)
        return self._chunks(left, run), self._chunks(right, run)

    def _chunks(self, lines: Iterable[Sequence[Key]], run: Run) -> List:
        return List(*(self._recipes.get(key, TaskRef(key)) for line in lines for key in line[run.chunks]))

    def _block_tasks(self, block: int) -> Iterator[ProductTask]:
        scheme, runs = self.scheme, self.group.runs
        is_parity = scheme.plain(block) is None
        scales = None
        if is_parity and not scheme.exact and len(runs) > 1:
            yield (chooser := self._scales_task(block))
            scales = TaskRef(chooser.key)

        parts = []
        for i, run in enumerate(runs):
            key = self._key(block, "-panel", i) if len(runs) > 1 else self._key(block)
            mark = self._mark("parity", block, 2 * run.length * scheme.products(block), run.inner)
            operands = self._operands(block, run)
            if is_parity:
                parts.append(ProductTask.of(key, mark, arithmetic.parity, scheme, block, *operands, scales))
            else:
                parts.append(ProductTask.of(key, mark, arithmetic.plain_product, scheme, *operands))
        yield from parts
        if len(parts) > 1:
            keys, prefix = [part.key for part in parts], self._key(block, "-sum")
            for key, terms, first in sum_tree(keys, self._key(block), prefix):
                mark = self._mark("parity", block, len(terms) - 1, runs[first].inner)
                yield ProductTask.of(key, mark, arithmetic.add, scheme, refs(terms))

    def _scales_task(self, block: int) -> ProductTask:
        # Each parity has its own, so that one straggler cannot hold up them all.
        group = self.group
        run, *later = group.runs
        for following in later:
            if run.length >= _SAMPLE_LENGTH:
                break
            run = Run(slice(0, following.chunks.stop), run.inner, run.length + following.length)
        lines = sum(group.heights) + sum(group.widths)
        flops = 2 * lines * run.length * prod(group.stack)
        mark = ProductMark(
            group.terms, "encode", group.blocks[0], (*group.stack, lines), flops, inner=run.inner
        )
        key = (f"ccam-encode-{self._name}", block - self._first_side_block)
        return ProductTask.of(key, mark, arithmetic.choose_scales, self.scheme, *self._operands(block, run))
